"""Prepares numeric features for a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64, Array
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.ml import common
from onnxjit.frontend.ops.ml.common import ML, as_rows, check_count
from onnxjit.frontend.registry import host_op, op
from onnxjit.ir import Tensor, dims


def _per_feature(name: str, values: Sequence[float], x: Tensor) -> Tensor:
    """One value for all features, or one for each position on the last axis."""
    if not values:
        raise InvalidGraph(f"{name} must be given for an input of {x.dtype}")
    if len(values) > 1 and not (x.rank and dims.same(x.shape[-1], len(values))):
        raise InvalidArgument(f"{name} is for {len(values)} features, and the input is {x}")
    array = np.array(values if len(values) > 1 else values[0])
    return ir.constant(array).cast(x.dtype)


@op("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x.cast(common.working_type(x))
    return ((x - _per_feature("offset", offset, x)) * _per_feature("scale", scale, x)).cast(FLOAT32)


_NORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "MAX": lambda x: x.max(-1, keepdims=True),
    "L1": lambda x: abs(x).sum(-1, keepdims=True),
    "L2": lambda x: ir.sqrt((x * x).sum(-1, keepdims=True)),
}


@op("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.cast(common.working_type(x))
    divisor = common.choose("norm", norm, _NORMS)(x)
    return (x / ir.where(ir.equal(divisor, 0), 1, divisor)).cast(FLOAT32)


@op("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if x.dtype.is_float else x.cast(FLOAT64)) > threshold).cast(x.dtype)


@op("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if not x.dtype.is_float:
        missing = ir.equal(x.cast(INT64), replaced_value_int64)
        return ir.where(missing, _per_feature("imputed_value_int64s", imputed_value_int64s, x), x)
    missing = (
        ir.is_nan(x) if math.isnan(replaced_value_float) else ir.equal(x, replaced_value_float)
    )
    return ir.where(missing, _per_feature("imputed_value_floats", imputed_value_floats, x), x)


@op("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    if not x.rank:
        raise InvalidArgument(f"cannot take features from the scalar {x}")
    x = x.unsqueeze(0) if x.rank == 1 else x
    return ir.take(x, ir.check_index(indices.reshape((indices.size,)), x.shape[-1]), -1)


@host_op("ArrayFeatureExtractor", domain=ML)
def extract_strings(x: Array, indices: Array) -> Array:
    """A classifier's last node is often this, with other indices on every call."""
    if not x.ndim:
        raise InvalidArgument("cannot take features from a scalar")
    try:
        return (x if x.ndim > 1 else x[None]).take(indices.ravel(), axis=-1)
    except IndexError as error:
        raise InvalidArgument(str(error)) from None


@op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input is cut, or padded with zeros, to its entry in `inputdimensions`."""
    check_count("inputdimensions", inputdimensions, 0, len(inputs))
    if min(inputdimensions, default=0) < 0:
        raise InvalidGraph(f"inputdimensions {list(inputdimensions)} must not be negative")
    parts = []
    for number, x in enumerate(inputs):
        x = x.reshape((x.shape[0], dims.product(x.shape[1:]))) if x.rank > 2 else as_rows(x)
        wanted = inputdimensions[number] if inputdimensions else x.shape[1]
        kept = wanted if x.shape[1] >= wanted else x.shape[1]
        parts.append(ir.pad(x.slice(1, 0, kept).cast(FLOAT32), [(0, 0), (0, wanted - kept)]))
    return ir.concat(parts, 1)
