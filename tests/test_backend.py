import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

from onnxjit import backend
from onnxjit.base.errors import InvalidArgument
from tests.support import parse

MODEL = parse("g (float[n] a, float[n] b) => (float[n] y, float[n] z) {y = Sub(a, b) z = Neg(a)}")
A, B = np.float32([5, 7]), np.float32([1, 2])


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_outputs_take_positions_and_names(inputs):
    outputs = backend.prepare(MODEL).run(inputs)
    assert outputs[0].tolist() == outputs["y"].tolist() == [4, 5]
    assert outputs["z"].tolist() == [-5, -7]


def test_a_single_input_needs_no_list():
    model = parse("g (float[n] a) => (float[n] y) {y = Neg(a)}").SerializeToString()
    assert backend.run_model(model, A)[0].tolist() == [-5, -7]


@pytest.mark.parametrize("options, expected", [({}, 1 / 2), ({"opset_version": 11}, 1 / 4)])
def test_a_node_runs_at_the_given_opset(options, expected):
    node = helper.make_node("Softmax", ["x"], ["y"])
    [y] = backend.run_node(node, [np.zeros((1, 2, 2), np.float32)], **options)
    assert (y == expected).all()


def test_a_node_may_skip_inputs_or_be_of_another_domain():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(clip, [A, np.float32(6)])[0].tolist() == [5, 6]
    binarizer = helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml", threshold=6.0)
    assert backend.run_node(binarizer, [A])[0].tolist() == [0, 1]


def test_misuse_is_refused():
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    with pytest.raises(InvalidArgument, match='"TPU"'):
        backend.prepare(MODEL, "TPU")
    with pytest.raises(InvalidArgument, match="2 inputs"):
        backend.run_model(MODEL, [A])


@pytest.mark.filterwarnings("ignore")
def test_onnx_runner_can_drive_it():
    runner = onnx.backend.test.BackendTest(backend, __name__)
    cases = runner.test_cases["OnnxBackendNodeModelTest"]
    names = ["test_add_cpu", "test_clip_cpu", "test_identity_sequence_cpu", "test_identity_opt_cpu"]
    result = unittest.TestSuite(map(cases, names)).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (4, [], [], [])
