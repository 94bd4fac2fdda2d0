"""Normalizations. Statistics are computed in float32 or better, whatever `stash_type` says."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT32, FLOAT64
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.ops.nn.pooling import lp_norm
from onnxjit.frontend.ops.nn.softmax import axes_from
from onnxjit.frontend.ops.nn.window_geometry import per_channel, spatial_axes
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims


def wide(x: Tensor) -> Tensor:
    """16-bit floats as float32."""
    return x.cast(FLOAT32) if x.dtype.is_narrow else x


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return x.cast(FLOAT64) if stash_type == FLOAT64.number else wide(x)


def affine(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x * scale + bias`, in the type and shape of `x`."""
    x = x * scale.cast(x.dtype).broadcast(x.shape)
    return x if bias is None else x + bias.cast(x.dtype).broadcast(x.shape)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with `axes` kept."""
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) * (x - mean)).mean(axes, keepdims=True)


@op("LayerNormalization", widen=False)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> list[Tensor]:
    axes, values = axes_from(x, axis), _stashed(x, stash_type)
    y = affine(ir.normalize(values, axes, epsilon), scale, bias).cast(x.dtype)
    if output_count == 1:
        return [y]
    mean, variance = moments(values, axes)
    stash = dtypes.from_number(stash_type)
    return [y, mean.cast(stash), (1 / ir.sqrt(variance + epsilon)).cast(stash)]


@op("RMSNormalization", widen=False)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    normalized = ir.normalize(_stashed(x, stash_type), axes_from(x, axis), epsilon, center=False)
    return affine(normalized, scale).cast(scale.dtype)


@op("InstanceNormalization")
def instance_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    consumed_inputs: Sequence[int] = (),
) -> Tensor:
    normalized = ir.normalize(x, spatial_axes(x), epsilon)
    return affine(normalized, per_channel(scale, x), per_channel(bias, x))


def _in_groups(x: Tensor, groups: int) -> Tensor:
    """[batch, groups, channels per group, *spatial]."""
    if x.rank < 2 or groups < 1 or not dims.same(x.shape[1] % groups, 0):
        raise Fail(f"cannot split the channels of {x} into {groups} groups")
    return x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@op("GroupNormalization", since=21)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    grouped = _in_groups(_stashed(x, stash_type), num_groups)
    normalized = ir.normalize(grouped, spatial_axes(grouped), epsilon).reshape(x.shape)
    return affine(normalized, per_channel(scale, x), per_channel(bias, x)).cast(x.dtype)


@op("GroupNormalization", since=18)
def group_normalization_per_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    """One scale and one bias for each group."""
    grouped = _in_groups(x, num_groups)
    return instance_normalization(grouped, scale, bias, epsilon=epsilon).reshape(x.shape)


@op("BatchNormalization", since=14, widen=False)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    output_count: int = 1,
) -> list[Tensor]:
    if output_count > 1 and not training_mode:
        raise InvalidGraph("the running mean and variance are outputs in training_mode only")
    values = wide(x.unsqueeze(1) if x.rank == 1 else x)
    axes = (0, *spatial_axes(values))

    def spread(vector: Tensor) -> Tensor:
        return per_channel(vector.cast(values.dtype), values)

    given = spread(mean), spread(variance)
    used = moments(values, axes) if training_mode else given
    # One factor and one offset per channel: they fold, and a convolution can absorb them.
    factor = spread(scale) / ir.sqrt(used[1] + epsilon)
    if training_mode:
        y = (values - used[0]) * factor + spread(bias)
    else:
        y = values * factor + (spread(bias) - used[0] * factor)
    running = [a * momentum + b * (1 - momentum) for a, b in zip(given, used, strict=True)]
    statistics = [each.reshape(mean.shape).cast(mean.dtype) for each in (*running, *used)]
    return [y.reshape(x.shape).cast(x.dtype), *statistics]


@op("BatchNormalization", widen=False)
def batch_normalization_by_outputs(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    consumed_inputs: Sequence[int] = (),
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    spatial: int = 1,
    output_count: int = 1,
) -> list[Tensor]:
    """The node trains if it has several outputs. Without `spatial`, each element is a channel."""
    values, vectors = x, [scale, bias, mean, variance]
    if not spatial and x.rank > 2:
        values = x.reshape((x.shape[0], dims.product(x.shape[1:])))
        vectors = [each.reshape((each.size,)) for each in vectors]
    trains = int(output_count > 1 and not is_test)
    y, *statistics = batch_normalization(
        values, *vectors, epsilon=epsilon, momentum=momentum, training_mode=trains
    )
    return [y.reshape(x.shape), *(each.reshape(mean.shape) for each in statistics)]


@op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise InvalidGraph(f"p must be 1 or 2, not {p}")
    norm = lp_norm(x, [axis], p, keepdims=True)
    return ir.where(ir.equal(norm, 0), 0, x / norm)


@op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = moments(x, axes or range(x.rank))
    return (x - mean) / (ir.sqrt(variance) + epsilon)


@op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise InvalidGraph(f"size must be positive, not {size}")
    widths: list[tuple[Dim, Dim]] = [(0, 0), ((size - 1) // 2, size // 2)]
    padded = ir.pad(x, [*widths, *((0, 0) for _ in spatial_axes(x))])
    neighbours = ir.windows(padded, 1, [size], [1], [1])
    energy = (neighbours * neighbours).sum(2) * (alpha / size) + bias
    if beta == 0.75:  # The default, for which two roots are much cheaper than a power.
        root = ir.sqrt(energy)
        return x / (root * ir.sqrt(root))
    return x * ir.power(energy, -beta)
