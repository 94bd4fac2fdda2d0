"""Every element type, from a file through Cast to the caller."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxjit
from onnxjit.base import dtypes
from tests.codegen.lanes import assert_identical
from tests.support import parse, run_op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DECLARED = [name for name, number in TensorProto.DataType.items() if number]
CASTABLE = [name for name in DECLARED if "COMPLEX" not in name]


def number_of(name):
    return TensorProto.DataType.Value(name)


def sample(name):
    """Five values, so that packed types end in a partial byte."""
    if name == "STRING":
        return np.array(["1", "2", "0", "-1", "3"], object)
    numbers = [1, 2, 0.5, 4, 8] if name == "FLOAT8E8M0" else [1, 2, 0, -1, 3]
    return np.array(numbers).astype(helper.tensor_dtype_to_np_dtype(number_of(name)))


@pytest.mark.parametrize("name", DECLARED)
def test_type_loads_and_comes_back_under_its_name(name):
    values, number = sample(name), number_of(name)
    model = parse("g () => () {}", 28)
    model.graph.initializer.append(numpy_helper.from_array(values, "raw"))
    model.graph.initializer.append(helper.make_tensor("typed", number, [5], values))
    model.graph.input.append(helper.make_tensor_value_info("x", number, [5]))
    for output in ("raw", "typed", "x"):
        model.graph.output.append(helper.make_tensor_value_info(output, number, [5]))
    session = onnxjit.InferenceSession(model)
    for got in session.run(None, {"x": values}):
        assert_identical(got, values)
    described = [*session.get_inputs(), *session.get_outputs()]
    assert {each.type for each in described} == {f"tensor({name.lower()})"}
    assert dtypes.from_numpy(values.dtype) is dtypes.from_number(number)


@pytest.mark.parametrize("name", CASTABLE)
def test_type_casts_to_and_from_the_others(name):
    """Small whole numbers survive every conversion."""
    others = ["FLOAT", "DOUBLE", "FLOAT16", "INT64", "UINT4", "STRING", "FLOAT8E5M2FNUZ"]
    nodes = [f"to_{each} = Cast<to = {number_of(each)}>(x)" for each in others]
    nodes += [f"from_{each} = Cast<to = {number_of(name)}>(to_{each})" for each in others]
    model = parse(f"g () => () {{ {' '.join(nodes)} }}", 28)
    model.graph.input.append(helper.make_tensor_value_info("x", number_of(name), [None]))
    outputs = [node.output[0] for node in model.graph.node]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))

    def ones_and_twos(type_name):
        values = sample(type_name)[[0, 0] if name in ("BOOL", "INT2") else [0, 1]]
        return np.tile(values, 37)

    results = onnxjit.InferenceSession(model).run(None, {"x": ones_and_twos(name)})
    for output, got in zip(outputs, results, strict=True):
        assert_identical(got, ones_and_twos(output[3:] if output.startswith("to_") else name))


@pytest.mark.parametrize(
    "name, unsaturated",
    [("FLOAT8E4M3FN", np.nan), ("FLOAT8E4M3FNUZ", np.nan), ("FLOAT8E5M2", np.inf)],
)
def test_saturate(name, unsaturated):
    x, dtype = np.float32([1e6, np.inf, -1e6, -np.inf, np.nan]), sample(name).dtype
    for saturate, limit in [(1, float(ml_dtypes.finfo(dtype).max)), (0, unsaturated)]:
        got = run_op("Cast", x, to=number_of(name), saturate=saturate)
        assert_identical(got, np.array([limit, limit, -limit, -limit, np.nan]).astype(dtype))


@pytest.mark.parametrize(
    "round_mode, saturate, codes",
    [
        ("up", 1, [127, 128, 128, 128, 0, 1, 0, 0, 254, 254, 255]),
        ("down", 1, [127, 127, 127, 127, 0, 0, 0, 0, 254, 254, 255]),
        ("nearest", 0, [127, 127, 127, 128, 0, 1, 255, 255, 255, 255, 255]),
    ],
)
def test_powers_of_two(round_mode, saturate, codes):
    lowest = 2.0**-127
    x = np.array([1, 1 + 2**-40, 1.5 - 2**-40, 1.5, lowest, 1.5 * lowest, lowest / 2, 0])
    x = np.append(x, [1e300, np.inf, np.nan])
    got = run_op("Cast", x, opset=24, to=24, round_mode=round_mode, saturate=saturate)
    assert got.view(np.uint8).tolist() == codes


@pytest.mark.parametrize("constants", [(), (0,)])
@pytest.mark.parametrize(
    "source, name, power",
    [
        (np.float64, "FLOAT16", 0),
        (np.float64, "BFLOAT16", 100),
        (np.float64, "FLOAT8E4M3FN", 3),
        (np.float64, "FLOAT6E2M3", 1),
        (np.int32, "BFLOAT16", 30),
        (np.int64, "BFLOAT16", 62),
        (np.int64, "FLOAT", 62),
    ],
)
def test_nothing_rounds_twice(source, name, power, constants):
    """A value just off a tie would land on it in a wider float, and then go the wrong way."""
    step = Fraction(float(ml_dtypes.finfo(sample(name).dtype).eps)) * 2**power
    nudge = step / 2**28 if source is np.float64 else 1
    values = [2**power + step / 2 + nudge, 2**power + 3 * step / 2 - nudge]
    x = np.array([*values, *(-value for value in values)]).astype(source)
    got = run_op("Cast", x, opset=28, to=number_of(name), constants=constants)
    assert got.astype(np.float64).tolist() == [2**power + step] * 2 + [-(2**power) - step] * 2


@pytest.mark.parametrize(
    "numbers, texts",
    [
        (np.float32([0.1, 1e10, -0.0, np.nan]), ["0.1", "10000000000", "-0", "NaN"]),
        (np.float64([np.pi, np.inf, -np.inf]), ["3.141592653589793", "INF", "-INF"]),
        (np.int64([-(2**63), 2**53 + 1]), ["-9223372036854775808", "9007199254740993"]),
        (np.uint64([2**64 - 1]), ["18446744073709551615"]),
        (np.array([True, False]), ["1", "0"]),
    ],
)
def test_text_round_trips(numbers, texts):
    got = run_op("Cast", numbers, to=TensorProto.STRING)
    assert got.tolist() == texts
    assert_identical(run_op("CastLike", got, numbers), numbers)


def test_text_in_other_spellings():
    texts = np.array(["100.5", "1E3", "-2.7", "+inf"], object)
    assert run_op("Cast", texts, to=TensorProto.FLOAT16)[[0, 1, 3]].tolist() == [100.5, 1e3, np.inf]
    assert run_op("Cast", texts[:3], to=TensorProto.INT32).tolist() == [100, 1000, -2]


@pytest.mark.parametrize("text, name", [("ten", "FLOAT"), ("NaN", "INT8"), ("1e99999999", "INT64")])
def test_bad_text_is_named(text, name):
    with pytest.raises(onnxjit.InvalidArgument, match=text):
        run_op("Cast", np.array([text], object), to=number_of(name))


def test_opset_1_names_the_type():
    assert_identical(run_op("Cast", np.float32([1.5]), opset=1, to="INT32"), np.int32([1]))


@pytest.mark.parametrize(
    "source, name",
    [("DOUBLE", "COMPLEX64"), ("INT4", "FLOAT4E2M1"), ("BOOL", "INT8"), ("FLOAT16", "BFLOAT16")],
)
def test_bit_cast(source, name):
    got = run_op("BitCast", sample(source), opset=26, to=number_of(name))
    assert (got.dtype, got.tobytes()) == (sample(name).dtype, sample(source).tobytes())


@pytest.mark.parametrize(
    "op_type, to", [("BitCast", 21), ("BitCast", 8), ("Cast", 0), ("Cast", 99)]
)
def test_impossible_targets_are_refused(op_type, to):
    with pytest.raises(onnxjit.InvalidGraph):
        run_op(op_type, np.int8([1]), opset=26, to=to)
