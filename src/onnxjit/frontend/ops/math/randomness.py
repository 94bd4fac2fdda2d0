"""Random operators.

Each takes a key after its inputs, which a host operator draws anew for every run. An element is a
hash of that key and its position, so it fuses, and does not depend on threads or vector widths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.load.graph import Node
from onnxjit.frontend.ops.tensor.casts import element_type
from onnxjit.frontend.registry import KEY_OPERATOR, host_op, op
from onnxjit.ir import Check, Dim, Tensor
from onnxjit.ir.primitives import casts, narrow_floats, scans, views
from onnxjit.runtime.seeds import key_source

_RATIO_IN_RANGE = Check(InvalidArgument, "the ratio of a dropout must be in [0, 1)")


@host_op(KEY_OPERATOR.op_type, domain=KEY_OPERATOR.domain, fresh=True)
class RandomKey:
    def __init__(self, *, seed: float | None = None) -> None:
        self._draw = key_source(seed)

    def __call__(self) -> Array:
        return self._draw()


def _always(node: Node, constants: Sequence[Tensor | None]) -> bool:
    return True


def _random_bits(key: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The SplitMix64 generator, whose nth output needs none of the earlier ones."""
    positions = ir.from_index(shape, lambda *index: views.flatten_index(index, shape))
    state = positions.cast(UINT64) * 0x9E3779B97F4A7C15 + key
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """Uniform in [0, 1), from as many leading bits as `dtype` holds, so that none rounds to 1."""
    if dtype is FLOAT64:
        return (bits >> 11).cast(INT64).cast(FLOAT64) * 2.0**-53
    count = narrow_floats.format_of(dtype).mantissa_bits + 1 if dtype.is_narrow else 24
    return (bits >> (64 - count)).cast(INT32).cast(FLOAT32) * 2.0**-count


def _happens(key: Tensor, shape: Sequence[Dim], probability: Tensor) -> Tensor:
    probability = probability.cast(casts.arithmetic_type(probability.dtype))
    return _fraction(_random_bits(key, shape), probability.dtype) < probability


def _checked(shape: Sequence[Dim], number: int) -> DType:
    dtype = element_type(number)
    if not dtype.is_float or dtype.bits < 16:
        raise InvalidGraph(f"cannot draw random numbers of the type {dtype}")
    if any(size < 0 for size in shape):
        raise InvalidGraph(f"the shape {list(shape)} has a negative size")
    return dtype


@op("RandomUniform", widen=False, draws=_always)
def uniform(
    key: Tensor, *, shape: Sequence[Dim], dtype: int = 1, low: float = 0.0, high: float = 1.0
) -> Tensor:
    result = _checked(shape, dtype)
    fraction = _fraction(_random_bits(key, shape), result)
    return (fraction * (high - low) + low).cast(result)


@op("RandomNormal", widen=False, draws=_always)
def normal(
    key: Tensor, *, shape: Sequence[Dim], dtype: int = 1, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    """By the Box-Muller transform."""
    result = _checked(shape, dtype)
    real, bits = casts.arithmetic_type(result), _random_bits(key, shape)
    # A float32 leaves enough bits unused for the angle.
    other_bits = bits << 32 if real is FLOAT32 else _random_bits(~key, shape)
    radius = ir.sqrt(ir.log(1 - _fraction(bits, real)) * -2)
    return (radius * ir.cos(_fraction(other_bits, real) * math.tau) * scale + mean).cast(result)


@op("RandomUniformLike", widen=False, draws=_always)
def uniform_like(
    x: Tensor, key: Tensor, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return uniform(key, shape=x.shape, dtype=dtype or x.dtype.number, low=low, high=high)


@op("RandomNormalLike", widen=False, draws=_always)
def normal_like(
    x: Tensor, key: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return normal(key, shape=x.shape, dtype=dtype or x.dtype.number, mean=mean, scale=scale)


@op("Bernoulli", since=15, widen=False, draws=_always)
def bernoulli(probability: Tensor, key: Tensor, *, dtype: int | None = None) -> Tensor:
    result = element_type(dtype or probability.dtype.number)
    return _happens(key, probability.shape, probability).cast(result)


@op("Multinomial", since=7, draws=_always)
def multinomial(logits: Tensor, key: Tensor, *, dtype: int = 6, sample_size: int = 1) -> Tensor:
    result = element_type(dtype)
    if result not in (INT32, INT64):
        raise InvalidGraph(f"the samples must be int32 or int64, not {result}")
    if sample_size < 1:
        raise InvalidGraph(f"sample_size must be positive, not {sample_size}")
    if logits.rank != 2 or logits.shape[1] < 1:
        raise InvalidArgument(f"expected [batch, classes] with some class, and got {logits}")
    batch, classes = logits.shape
    weights = ir.exp(logits - logits.max(1, keepdims=True))
    bounds = scans.scan("add", weights.cast(FLOAT64), 1)
    fractions = _fraction(_random_bits(key, (batch, sample_size)), FLOAT64)
    points = fractions * bounds.slice(1, classes - 1, 1)
    return (bounds.unsqueeze(1) <= points.unsqueeze(2)).cast(result).sum(2)


def _drop(x: Tensor, ratio: Tensor | None, key: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result, and the mask of what is kept. Without a key, that is everything."""
    if key is None:
        return x, ir.full(x.shape, True, BOOL)
    real = casts.arithmetic_type(x.dtype)
    ratio = ir.constant(0.5, real) if ratio is None else ratio.reshape(()).cast(real)
    kept = ~_happens(ir.require(key, (ratio >= 0) & (ratio < 1), _RATIO_IN_RANGE), x.shape, ratio)
    scaled = x.cast(real) * ir.where(kept, 1 / (1 - ratio), 0)
    return casts.cast(scaled, x.dtype, saturate=True), kept


@op("Dropout", widen=False, draws=lambda node, _: not node.attributes.get("is_test"))
def dropout_unless_testing(
    x: Tensor,
    key: Tensor | None = None,
    *,
    ratio: float = 0.5,
    is_test: int = 0,
    consumed_inputs: object = None,
) -> tuple[Tensor, Tensor]:
    result, kept = _drop(x, ir.constant(ratio), key)
    return result, kept.cast(x.dtype)


@op("Dropout", since=7, widen=False)
def dropout_in_inference(x: Tensor, *, version: int, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    """These versions have no way to ask for training."""
    return x, ir.full(x.shape, 1, x.dtype if version < 10 else BOOL)


def _may_train(node: Node, constants: Sequence[Tensor | None]) -> bool:
    return len(constants) == 3 and (constants[2] is None or bool(constants[2].array().any()))


@op("Dropout", since=12, widen=False, draws=_may_train)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    key: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _drop(x, ratio, key if training is not None and training.item() else None)
