"""A model with several regions, a host operator and external data: every kind of cache record."""

import numpy as np
import onnx

import onnxjit
from tests.support import assert_close, parse

_GRAPH = """g (float[n, 64] x, float[k] b) => (float[] y, int64[] z) {
    p = MatMul(x, w) y = Add(p, b) found = NonZero(b) z = Neg(found) }"""
_RANDOM = np.random.default_rng(0)
_X = _RANDOM.standard_normal((3, 64), np.float32)


class SavedModel:
    def __init__(self, path, width):
        self._path, self._weights = path, _RANDOM.standard_normal((64, width), np.float32)
        model = parse(_GRAPH, w=self._weights)
        onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.data")

    def check(self):
        """Load it, check the answers of two plans, and return the count of compilations."""
        session = onnxjit.InferenceSession(self._path)
        for bias in (self._weights[0, :1], self._weights[0]):
            y, z = session.run(None, {"x": _X, "b": bias})
            assert_close(y, _X @ self._weights + bias)
            assert_close(z, -np.array(bias.nonzero()))
        return session.compilation_count
