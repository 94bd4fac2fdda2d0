"""Every superseded version of every operator, against ONNX Runtime or onnx.reference."""

import re

import numpy as np
import pytest

import onnxjit
from tests.conformance import corpus, judge, older_versions
from tests.support import assert_close, assert_like_onnxruntime, node_model, parse, run_op

SCHEMAS = older_versions.older_schemas()
CASES = older_versions.by_operator(corpus.generate())
MAX_CASES = 4

# By "version case". In these, the second opinion departs from the specification.
DEPARTURES = [
    r"AveragePool-1 .*(pads|same)",  # It counts the padding.
    r"AveragePool-19 .*dilations_(same|large)",  # Its windows ignore the dilation.
    r"LogSoftmax-1 .*float16",  # It applies version 13.
    r"OneHot-9 .*(negative_ind|out_of_range)",  # It wraps negative indices, as version 11 does.
    r"MeanVarianceNormalization-.*zero_variance",  # It leaves out the function's epsilon.
    r"Mod-.*float.*fmod_0",  # It takes what only opset 28 allows.
    r"Scatter\w+-16 .*(max|min)|Scatter\w+-1[68] .*mean",  # The same, for later reductions.
    r"Cast-.*to_FLOAT8E4M3FN$",  # It returns the bytes.
    r"Cast(Like)?-.*to_U?INT[24]$",  # These are undefined.
    r"Attention-.*qk_matmul_bias.*causal",  # It masks with a finite number.
]

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4, 6, 6)).astype(np.float32)
BOXES = np.float32([[0, 0, 4, 5], [1.5, 0.5, 3, 3.5]])
STATISTICS = [*abs(X[0, :, 0, :4]) + 0.5]
NONE, SCALES = np.float32([]), np.float32([1, 1, 1.5, 0.5])
STEPS, WEIGHTS = X[:, 0], [X[:1, 1, :3], X[:1, 2, :3, :3]]
RESIZE = {"mode": "linear", "coordinate_transformation_mode": "tf_half_pixel_for_nn"}

# The corpus has no case that these can say, or neither peer runs them. Each comes with the first
# version that ONNX Runtime does run, and a node that means the same there.
RESTATED = {
    "Split-1": (2, [X], {"axis": 1, "split": [1, 3], "outputs": 2}, {}),
    "Clip-1": (6, [X], {"min": -0.5, "max": 1.0}, {"consumed_inputs": [0]}),
    "MaxRoiPool-1": (1, [X, np.pad(BOXES, [(0, 0), (1, 0)])], {"pooled_shape": [2, 3]}, {}),
    "LpPool-1": (2, [X], {"kernel_shape": [2, 3], "p": 3}, {"p": 3.0}),
    "Dropout-1": (7, [X], {"ratio": 0.3}, {"is_test": 1, "consumed_inputs": [0]}),
    "Dropout-6": (7, [X], {"ratio": 0.3}, {"is_test": 1}),
    "BatchNormalization-1": (7, [X, *STATISTICS], {}, {"is_test": 1, "consumed_inputs": [0]}),
    "BatchNormalization-6": (7, [X, *STATISTICS], {"epsilon": 0.1}, {"is_test": 1}),
    "Gemm-1": (7, [X[0, 0], X[0, 1], X[0, 2, 0]], {"transB": 1, "beta": 0.5}, {"broadcast": 1}),
    "RNN-1": (7, [STEPS, *WEIGHTS], {"hidden_size": 3}, {"output_sequence": 1}),
    "DepthToSpace-1": (1, [X], {"blocksize": 2}, {}),
    "RoiAlign-10": (10, [X, BOXES, np.int64([1, 0])], {"output_width": 3}, {}),
    "Resize-10": (10, [X, SCALES], {"mode": "linear"}, {}),
    "Resize-11": (11, [X, NONE, SCALES], RESIZE, {}),
    "Optional-15": (15, [X], {}, {}),
    "MeanVarianceNormalization-13": (13, [X], {"axes": [0, 2]}, {}),
}
# These changed their form too much for that, or have random results.
TESTED_APART = {
    *("Cast-1", "Tile-1", "LabelEncoder-1", "GroupNormalization-18", "Upsample-1", "Loop-1"),
    *(f"TreeEnsemble{kind}-{n}" for kind in ("Classifier", "Regressor") for n in (1, 3)),
    *(f"Random{kind}{like}-1" for kind in ("Normal", "Uniform") for like in ("", "Like")),
    *("Multinomial-7", "Bernoulli-15"),
}


@pytest.mark.parametrize("name", sorted(SCHEMAS.keys() - RESTATED.keys() - TESTED_APART))
def test_cases_of_the_corpus(name):
    schema, compared = SCHEMAS[name], 0
    cases = [
        case
        for case in CASES[schema.name]
        if not any(re.match(pattern, f"{name} {case.name}") for pattern in DEPARTURES)
    ]
    for number in np.random.default_rng(schema.since_version).permutation(len(cases)):
        restated = older_versions.restate(cases[number], schema)
        if restated and (expected := older_versions.second_opinion(*restated)):
            got = onnxjit.InferenceSession(restated[0]).run(None, restated[1])
            rtol = 2**-6 if "bf16" in cases[number].name else max(cases[number].rtol, 1e-3)
            atol = 1e-3 if schema.name == "DFT" else 1e-5
            judge.assert_matches(got, expected, rtol, atol, cases[number].name)
            if (compared := compared + 1) == MAX_CASES:
                break
    assert compared, "no case was compared"


@pytest.mark.parametrize("name", RESTATED)
def test_versions_that_the_corpus_cannot_say(name):
    schema, (opset, inputs, attributes, former) = SCHEMAS[name], RESTATED[name]
    model, feeds = node_model(
        schema.name, *inputs, opset=schema.since_version, **attributes | former
    )
    expected = older_versions.second_opinion(
        *node_model(schema.name, *inputs, opset=opset, **attributes)
    )
    for pair in zip(onnxjit.InferenceSession(model).run(None, feeds), expected, strict=True):
        assert_close(*pair)


def test_upsample_1():
    y = run_op("Upsample", X, height_scale=2.0, width_scale=3.0, opset=1)
    assert_close(y, X.repeat(2, 2).repeat(3, 3))


def test_loop_1():
    text = """g (int64 n, bool go, float[6] x) => (float[6] y, float[?, 6] all) {
        y, all = Loop (n, go, x) <body = b (int64 i, bool c, float[6] a) => (bool d, float[6] b,
            float[6] each) { d = Identity (c)  b = Add (a, x)  each = Neg (a) }>
    }"""
    feeds = {"n": np.array(3), "go": np.array(True), "x": X[0, 0, 0]}
    assert_like_onnxruntime(parse(text, 10), feeds)


@pytest.mark.parametrize(
    "op_type, inputs, attributes",
    [
        ("RandomNormal", [], {"shape": [50]}),
        ("RandomUniform", [], {"shape": [50]}),
        ("RandomNormalLike", [X], {}),
        ("RandomUniformLike", [X], {}),
        ("Multinomial", [X[0, 0]], {"sample_size": 9}),
        ("Bernoulli", [abs(X) % 1], {}),
    ],
)
def test_random_operators_only_gained_types(op_type, inputs, attributes):
    old, new = (run_op(op_type, *inputs, seed=1.0, opset=n, **attributes) for n in (21, 22))
    assert_close(old, new, 0)
    assert old.std() > 0


@pytest.mark.parametrize("op_type, expected", [("HasElement", np.array(True)), ("GetElement", X)])
def test_opset_15_unwraps_an_optional_tensor(op_type, expected):
    text = f"g (optional(float[2, 4, 6, 6]) x) => (y) {{ y = Optional{op_type} (x) }}"
    assert_close(*onnxjit.InferenceSession(parse(text, 15)).run(None, {"x": X}), expected)
