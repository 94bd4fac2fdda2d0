"""Resident memory over many calls, loads and compilations."""

import ctypes
import gc
import os
import tempfile
from collections.abc import Callable
from unittest import mock

import numpy as np

import onnxjit
from onnxjit.engine.cache import store
from tests.reliability.limits import resident_bytes
from tests.support import assert_close, parse

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((64, 64), np.float32)
# Attention, a size that depends on data, and a node that runs in Python.
GRAPH = """g (float[batch, length, 64] x) => (float[] y, int64[] z) {
    q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, k) p = Softmax(s)
    y = MatMul(p, x) top = ReduceMax<keepdims = 0>(x, last) r = Relu(top)
    found = NonZero(r) z = Neg(found) }"""


def watch(step: Callable[[int], object], count: int) -> str:
    """Caches fill during the first fifth, so growth is counted over the rest."""
    sizes = []
    for number in range(count):
        step(number)
        if (number + 1) % (count // 5) == 0:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            sizes.append(resident_bytes())
    each = (sizes[-1] - sizes[0]) / (count * 4 / 5)
    return f"{', '.join(f'{size / 1e6:.1f}' for size in sizes)} MB ({each:+,.0f} bytes each)"


def calls():
    session = onnxjit.InferenceSession(parse(GRAPH, w=WEIGHTS, last=[2]))
    pool, options = RANDOM.standard_normal((8, 64, 64), np.float32), onnxjit.RunOptions()

    def call(number):
        x = pool[: RANDOM.integers(1, 9), : RANDOM.integers(1, 65)]
        if number % 100:
            [y, _] = session.run(None, {"x": x}, options if number % 2 else None)
            assert y.shape == x.shape
        else:
            try:
                session.run(None, {"x": x[..., :7]})
            except onnxjit.InvalidArgument:
                return
            raise AssertionError("a wrong shape was accepted")

    return call


def loads(distinct: int):
    """The models differ in a literal, and so in their generated code."""

    def load(number):
        graph = "g (float[n, 64] x) => (float[n, 64] y) { p = MatMul(x, w) y = Add(p, shift) }"
        shift = np.float32(number % distinct)
        session = onnxjit.InferenceSession(parse(graph, w=WEIGHTS, shift=shift))
        assert_close(session.run(None, {"x": WEIGHTS})[0], WEIGHTS @ WEIGHTS + shift)

    return load


def recompilations():
    """Each scale needs a plan of its own, and the session keeps only a few."""
    graph = """g (float[1, 1, 64, 64] x, float[4] scales) => (float[] y) {
        y = Resize<mode = "linear">(x, "", scales) }"""
    session = onnxjit.InferenceSession(parse(graph))

    def call(number):
        scales = np.float32([1, 1, 1, 8 + number % 200 / 100])
        session.run(None, {"x": WEIGHTS[None, None], "scales": scales})
        assert session.compilation_count > number

    return call


def measure():
    yield f"100,000 calls with random shapes: {watch(calls(), 100_000)}"
    yield f"1,000 loads of 100 models, each compiled: {watch(loads(100), 1000)}"
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {store.DIRECTORY: folder}),
    ):
        yield f"1,000 loads of 100 models from the cache: {watch(loads(100), 1000)}"
    yield f"1,000 loads of 1,000 models: {watch(loads(1000), 1000)}"
    yield f"1,000 compilations in one session: {watch(recompilations(), 1000)}"
