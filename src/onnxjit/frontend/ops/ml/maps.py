"""Converts between maps and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from onnxjit.base.dtypes import FLOAT32, INT64, STRING, Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.ml.common import ML, choose, one_of
from onnxjit.frontend.ops.tensor.casts import cast_text
from onnxjit.frontend.registry import host_op
from onnxjit.runtime.values import Map

# Looking up this many words of a vocabulary costs as much as placing one entry of a map.
_DENSE_SHARE = 4


@host_op("ZipMap", domain=ML, fresh=True)
class ZipMap:
    def __init__(
        self,
        *,
        classlabels_int64s: Sequence[int] | None = None,
        classlabels_strings: Sequence[str] | None = None,
    ) -> None:
        labels = one_of(
            classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings
        )
        self._keys = tuple(labels.tolist())
        self._blank = dict.fromkeys(self._keys, 0.0)

    def __call__(self, x: Array) -> list[dict[Any, float]]:
        if not isinstance(x, np.ndarray) or x.dtype != np.float32:
            raise InvalidGraph("the input must be a tensor of float32")
        if x.ndim not in (1, 2) or x.shape[-1] != len(self._keys):
            shape = list(x.shape)
            raise InvalidArgument(f"the input {shape} must have {len(self._keys)} columns")
        if x.size == len(self._keys) > 0:
            return [dict(zip(self._keys, x.ravel().tolist()))]  # noqa: B905
        # Copying a dict is much cheaper than growing one.
        maps = list(map(dict.copy, repeat(self._blank, len(x))))
        for key, column in zip(self._keys, x.T.tolist(), strict=True):
            for each, value in zip(maps, column, strict=True):
                each[key] = value
        return maps


def _checked(x: object) -> Map:
    if not isinstance(x, Map):
        raise InvalidGraph("the input must be declared as a map")
    return x


def _row_of(value: Any, count: int, dtype: DType) -> Array:
    return np.full((1, count), value, dtype.numpy)


@host_op("DictVectorizer", domain=ML, fresh=True)
class DictVectorizer:
    """Keys outside the vocabulary are passed over, as in scikit-learn."""

    def __init__(
        self,
        *,
        int64_vocabulary: Sequence[int] | None = None,
        string_vocabulary: Sequence[str] | None = None,
    ) -> None:
        keys = one_of(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary)
        self._keys = keys.tolist()
        self._positions: dict[Any, list[int]] = {}
        for position, key in enumerate(self._keys):
            self._positions.setdefault(key, []).append(position)

    def __call__(self, x: Any) -> Array:
        dtype, count = _checked(x).dtype, len(self._keys)
        missing = "" if dtype is STRING else 0
        if count < _DENSE_SHARE * len(x):
            return np.fromiter(map(x.get, self._keys, repeat(missing)), dtype.numpy, count)[None]
        result = _row_of(missing, count, dtype)
        for key, value in x.items():
            for position in self._positions.get(key, ()):
                result[0, position] = value
        return result


@host_op("CastMap", domain=ML, fresh=True)
class CastMap:
    def __init__(
        self, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
    ) -> None:
        types = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}
        self._dtype, self._count = choose("cast_to", cast_to, types), max_map
        self._is_sparse = choose("map_form", map_form, {"DENSE": False, "SPARSE": True})
        if self._is_sparse and max_map < 1:
            raise InvalidGraph(f"max_map is {max_map}, and must be positive")

    def __call__(self, x: Any) -> Array:
        keys = sorted(_checked(x))
        if keys and isinstance(keys[0], str):
            raise InvalidGraph("the map's keys must be int64, not strings")
        values = np.fromiter(map(x.get, keys), x.dtype.numpy, len(keys))[None]
        values = cast_text(values, to=self._dtype.number)
        if not self._is_sparse:
            return values
        for key in keys[:1] + keys[-1:]:
            if not 0 <= key < self._count:
                raise InvalidArgument(f"the key {key} is outside [0, {self._count - 1}]")
        result = _row_of("0" if self._dtype is STRING else 0, self._count, self._dtype)
        result[:, keys] = values
        return result
