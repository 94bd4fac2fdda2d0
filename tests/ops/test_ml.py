"""The operators of ai.onnx.ml other than trees."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.special import ndtri

import onnxjit
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from tests.support import assert_close, assert_like_onnxruntime, node_model, run_op

ML = "ai.onnx.ml"
X = np.float32([[1, -2, 0], [0, 0, 0], [3, 4, 7], [-1, -5, -2]])
WORDS = np.array([["b", "?"], ["a", "b"]], object)
WEIGHTS = [0.5, -1.0, 0.25, 2.0, 0.0, -0.75]
SVC = {
    "outputs": 2,
    "classlabels_ints": [4, 2, 9],
    "vectors_per_class": [1, 1, 1],
    "support_vectors": [*WEIGHTS, 1.0, 1.0, 1.0],
    "coefficients": WEIGHTS,
    "rho": [0.1, -0.2, 0.3],
    "kernel_type": "RBF",
    "kernel_params": [0.1, 0.0, 0.0],
}
LINEAR = {"outputs": 2, "coefficients": WEIGHTS, "intercepts": [0.5, -1.0]}


@pytest.mark.parametrize(
    "op_type, inputs, attributes",
    [
        ("Scaler", [X.astype(np.int64)], {"offset": [1.0, 2.0, 3.0], "scale": [2.0, 0.5, 1.0]}),
        ("Scaler", [X[0].astype(np.float64)], {"offset": [1.0], "scale": [2.0]}),
        ("Normalizer", [X], {"norm": "MAX"}),
        ("Normalizer", [X.astype(np.int32)], {"norm": "L1"}),
        ("Normalizer", [X[0]], {"norm": "L2"}),
        ("Imputer", [X], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": 0.0}),
        (
            "Imputer",
            [np.int64(X)],
            {"imputed_value_int64s": [2**60 + 1], "replaced_value_int64": 4},
        ),
        ("ArrayFeatureExtractor", [X[0], np.int64([[2], [0]])], {}),
        ("ArrayFeatureExtractor", [WORDS, np.int64([1, 1, 0])], {}),
        ("FeatureVectorizer", [X, X, X], {"inputdimensions": [3, 2, 5]}),
        ("OneHotEncoder", [X + 0.5], {"cats_int64s": [4, 0, -1]}),
        ("OneHotEncoder", [np.int64([4, 0])], {"cats_int64s": [4, 0, -1], "zeros": 0}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["a", "b"]}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [5, 3]}),
        ("CategoryMapper", [np.int64(X)], {"cats_strings": ["a", "b"], "cats_int64s": [4, 0]}),
        ("LabelEncoder", [WORDS], {"opset": 1, "classes_strings": ["a", "b"], "default_int64": 9}),
        ("LabelEncoder", [np.int64(X)], {"opset": 1, "classes_strings": ["a", "b"]}),
        ("LabelEncoder", [X], {"opset": 2, "keys_floats": [4.0], "values_strings": ["four"]}),
        (
            "LabelEncoder",
            [np.int64(X)],
            {"keys_int64s": [7, -5, 0, 3, 9], "values_floats": WEIGHTS[:5]},
        ),
        ("LinearRegressor", [X[0]], {"coefficients": WEIGHTS, "targets": 2}),
        ("LinearClassifier", [X], {**LINEAR, "classlabels_strings": ["n", "y"]}),
        (
            "LinearClassifier",
            [np.int32(X)],
            {**LINEAR, "classlabels_ints": [3, 1], "post_transform": "SOFTMAX"},
        ),
        (
            "LinearClassifier",
            [X],
            {
                "outputs": 2,
                "coefficients": WEIGHTS[:3],
                "intercepts": [0.25],
                "classlabels_ints": [3, 1],
            },
        ),
        ("SVMClassifier", [X], SVC),
        ("SVMClassifier", [X], {**SVC, "prob_a": [-2.0, -1.0, -3.0], "prob_b": [0.1, 0.0, -0.2]}),
        (
            "SVMClassifier",
            [X],
            {
                **SVC,
                "classlabels_ints": [1, 0],
                "vectors_per_class": [2, 1],
                "coefficients": WEIGHTS[:3],
                "rho": [0.1],
            },
        ),
        (
            "SVMClassifier",
            [X],
            {
                "outputs": 2,
                "classlabels_ints": [1, 2, 3],
                "coefficients": SVC["support_vectors"],
                "rho": [0.5],
                "kernel_params": [0.0] * 3,
            },
        ),
        (
            "SVMRegressor",
            [X],
            {
                "coefficients": WEIGHTS[:3],
                "rho": [-0.5],
                "one_class": 1,
                "kernel_params": [0.0] * 3,
            },
        ),
    ],
)
def test_like_onnxruntime(op_type, inputs, attributes):
    assert_like_onnxruntime(*node_model(op_type, *inputs, domain=ML, dynamic=True, **attributes))


def test_a_row_of_nan_spoils_no_other_probabilities():
    options = {**SVC, "prob_a": [-2.0, -1.0, -3.0], "prob_b": [0.1, 0.0, -0.2], "domain": ML}
    _, alone = run_op("SVMClassifier", X, **options)
    _, mixed = run_op("SVMClassifier", np.vstack([X, X[:1] * np.nan]), **options)
    assert_close(mixed, np.vstack([alone, alone[:1] * np.nan]))


def transformed(scores, name):
    identity = np.eye(len(scores)).ravel().tolist()
    options = {"coefficients": identity, "targets": len(scores), "post_transform": name}
    return run_op("LinearRegressor", np.float32(scores), domain=ML, **options)[0]


def test_probit_is_the_normal_quantile():
    p = np.float32([0, 1e-30, 1e-6, 0.02, 0.03, 0.3, 0.5, 0.50001, 0.9, 0.99, 1, -0.1, 1.1])
    np.testing.assert_allclose(transformed(p, "PROBIT"), ndtri(np.float64(p)), rtol=2e-7)


@pytest.mark.parametrize(
    "scores, expected",
    [([0, 1, 1], [0, 0.5, 0.5]), ([0, 0, 0], [0, 0, 0]), ([-200, 0, 0], [1, 0, 0])],
)
def test_softmax_zero_passes_over_zeros(scores, expected):
    assert transformed(scores, "SOFTMAX_ZERO").tolist() == expected


@pytest.mark.parametrize("opset, expected", [(2, [-1, 2, 1, 4, -1]), (4, [2, 2, 1, 4, -1])])
def test_float_keys(opset, expected):
    x = np.float32([-0.0, 0.0, -np.nan, 5, np.inf])
    table = {"keys_floats": [np.nan, 0.0, 5.0, 5.0], "values_int64s": [1, 2, 3, 4]}
    assert run_op("LabelEncoder", x, domain=ML, opset=opset, **table).tolist() == expected


@pytest.mark.parametrize("gap", [3, 50], ids=["dense", "sparse"])
def test_a_large_table_is_searched_exactly(gap):
    keys = np.random.default_rng(0).permutation(1000) * gap + 2**62
    table = dict(zip(keys.tolist(), range(1000), strict=True))
    x = np.append(np.arange(-2, 1001 * gap) + 2**62, [-(2**63), -(2**62), 2**63 - 1])
    values = numpy_helper.from_array(np.arange(1000, dtype=np.int16))
    y = run_op("LabelEncoder", x, domain=ML, keys_int64s=keys.tolist(), values_tensor=values)
    assert_close(y, np.int16([table.get(key, -1) for key in x.tolist()]))


def test_integers_are_binarized_against_the_exact_threshold():
    assert run_op("Binarizer", np.int32([-1, 0]), domain=ML, threshold=-0.5).tolist() == [0, 1]


def run_on_map(op_type, value, value_type, **attributes):
    model, _ = node_model(op_type, X, domain=ML, **attributes)
    values = helper.make_tensor_type_proto(value_type, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, values))
    return onnxjit.InferenceSession(model).run(None, {"x0": value})[0]


@pytest.mark.parametrize(
    "op_type, value, value_type, attributes, expected",
    [
        (
            "CastMap",
            {3: 1.5, -1: -2.5},
            TensorProto.FLOAT,
            {"cast_to": "TO_INT64"},
            np.int64([[-2, 1]]),
        ),
        (
            "CastMap",
            {2: "1.5", 0: "4"},
            TensorProto.STRING,
            {"map_form": "SPARSE", "max_map": 4},
            np.float32([[4, 0, 1.5, 0]]),
        ),
        ("CastMap", {}, TensorProto.FLOAT, {}, np.float32([[]])),
        (
            "DictVectorizer",
            {5: 0.1},
            TensorProto.DOUBLE,
            {"int64_vocabulary": [1, 5]},
            np.float64([[0, 0.1]]),
        ),
        (
            "DictVectorizer",
            {1: "a"},
            TensorProto.STRING,
            {"int64_vocabulary": [1, 5]},
            np.array([["a", ""]], object),
        ),
    ],
)
def test_maps_become_tensors(op_type, value, value_type, attributes, expected):
    assert_close(run_on_map(op_type, value, value_type, **attributes), expected)


def test_a_sparse_key_must_fit():
    with pytest.raises(InvalidArgument, match="key -1"):
        run_on_map("CastMap", {-1: 1.0}, TensorProto.FLOAT, map_form="SPARSE", max_map=2)


@pytest.mark.parametrize(
    "x, expected",
    [(X[0], [{"a": 1, "b": -2, "c": 0}]), (X[:0], []), (X[2:3], [{"a": 3, "b": 4, "c": 7}])],
)
def test_zip_map(x, expected):
    assert run_op("ZipMap", x, domain=ML, classlabels_strings=["a", "b", "c"]) == expected


@pytest.mark.parametrize(
    "op_type, inputs, attributes, error, message",
    [
        ("Scaler", [X], {"offset": [1.0, 2.0]}, InvalidArgument, "2 features"),
        ("Normalizer", [X], {"norm": "L3"}, InvalidGraph, "L3"),
        ("Imputer", [X], {"imputed_value_int64s": [1]}, InvalidGraph, "imputed_value_floats"),
        ("ArrayFeatureExtractor", [X, np.int64([3])], {}, InvalidArgument, "index 3"),
        ("ArrayFeatureExtractor", [WORDS, np.int64([2])], {}, InvalidArgument, "index 2"),
        ("OneHotEncoder", [X], {"cats_int64s": [1], "zeros": 0}, Fail, "is unknown"),
        (
            "OneHotEncoder",
            [WORDS],
            {"cats_strings": ["a", "b"], "zeros": 0},
            Fail,
            r"\? is unknown",
        ),
        (
            "LabelEncoder",
            [X],
            {"keys_int64s": [1], "values_int64s": [1]},
            InvalidGraph,
            "keys are int64",
        ),
        (
            "LabelEncoder",
            [X],
            {"keys_floats": [1.0], "values_int64s": [1, 2]},
            InvalidGraph,
            "2 values",
        ),
        ("LinearRegressor", [X], {"coefficients": WEIGHTS}, InvalidArgument, "6 features"),
        ("LinearClassifier", [X], LINEAR, InvalidGraph, "exactly one of classlabels"),
        (
            "SVMClassifier",
            [X],
            {**SVC, "vectors_per_class": [1, 1, 2]},
            InvalidGraph,
            "coefficients",
        ),
        ("SVMClassifier", [X], {**SVC, "prob_a": [1.0] * 3}, InvalidGraph, "prob_b"),
        ("ZipMap", [X], {"classlabels_int64s": [1]}, InvalidArgument, "1 columns"),
        ("CastMap", [X], {}, InvalidGraph, "map|float32"),
    ],
)
def test_refusals(op_type, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op(op_type, *inputs, domain=ML, **attributes)
