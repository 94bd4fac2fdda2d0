"""What the tests of the neural-network operators share."""

import numpy as np
from onnx.reference import ReferenceEvaluator

import onnxjit
from tests.support import assert_like_peer, node_model, run_onnxruntime


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([*shape, 1]).standard_normal(shape).astype(dtype)


def floats(*values):
    return np.array(values, np.float32)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def check(op_type, *inputs, others=(), plans=1, peer=run_onnxruntime, tolerance=1e-5, **options):
    """Compare one node with a peer.

    With `others`, further first inputs, no size is declared and `plans` must serve them all.
    """
    model, feeds = node_model(op_type, *inputs, dynamic=bool(others), **options)
    session = onnxjit.InferenceSession(model)
    guessed = session.compilation_count
    for each in [feeds, *({**feeds, "x0": x} for x in others)]:
        assert_like_peer(session.run(None, each), model, each, tolerance, peer)
    assert not others or session.compilation_count - guessed <= plans
