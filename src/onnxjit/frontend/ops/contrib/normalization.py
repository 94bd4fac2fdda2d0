"""Layer normalization, fused with the sums that come before it."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, INT32, INT64
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.contrib.common import contrib, floating, plus, shaped
from onnxjit.frontend.ops.nn import normalization
from onnxjit.frontend.ops.nn.softmax import axes_from
from onnxjit.frontend.ops.quantization.linear import per_tensor
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import quantized

_EPSILON = 1e-12
_ID_IN_RANGE = ir.Check(InvalidArgument, "the id {value} is outside a table of {limit} rows")


@op("SimplifiedLayerNormalization", widen=False)
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """ONNX Runtime's name for RMSNormalization, which it keeps in the default domain."""
    y = normalization.rms_normalization(
        floating(x), scale, axis=axis, epsilon=epsilon, stash_type=stash_type
    )
    values = normalization.wide(x)
    energy = (values * values).mean(axes_from(x, axis), keepdims=True)
    return [y, (1 / ir.sqrt(energy + epsilon)).cast(FLOAT32)]


def _skip_and_normalize(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    center: bool,
) -> list[Tensor]:
    values = normalization.wide(floating(x))
    total = values + skip.cast(values.dtype).broadcast(x.shape)
    total = plus(total, None if bias is None else bias.cast(values.dtype))
    y = normalization.affine(ir.normalize(total, -1, epsilon, center=center), gamma, beta)
    mean, variance = normalization.moments(total, [-1])
    if not center:
        mean, variance = ir.full(mean.shape, 0, FLOAT32), (total * total).mean(-1, keepdims=True)
    statistics = [each.cast(FLOAT32) for each in (mean, 1 / ir.sqrt(variance + epsilon))]
    return [y.cast(x.dtype), *statistics, total.cast(x.dtype)]


@contrib("SkipLayerNormalization", widen=False)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    return _skip_and_normalize(x, skip, gamma, beta, bias, epsilon, center=True)


@contrib("SkipSimplifiedLayerNormalization", widen=False)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = _EPSILON
) -> list[Tensor]:
    return _skip_and_normalize(x, skip, gamma, None, bias, epsilon, center=False)


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """Look rows up. Unlike an index of Gather, an id is never negative."""
    if not ids.dtype.is_integer:
        raise InvalidGraph(f"ids must be integers, and are {ids}")
    rows, ids = shaped("a table", table, None, None).shape[0], ids.cast(INT64)
    return ir.take(table, ir.require(ids, (ids >= 0) & (ids < rows), _ID_IN_RANGE, rows), 0)


@contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,  # It only tells shape inference whether there is a mask index.
) -> list[Tensor]:
    if words is None or positions is None or gamma is None or beta is None:
        raise InvalidGraph("word_embedding, position_embedding, gamma and beta are required")
    batch, tokens = shaped("input_ids", ids, None, None).shape
    total = rows_of(floating(words), ids)
    if position_ids is None:
        placed = shaped("position_embedding", positions, None, None).slice(0, 0, tokens)
    else:
        placed = rows_of(positions, position_ids)
    total += placed.broadcast(total.shape)
    if segment_ids is not None and segments is not None:
        total += rows_of(segments, shaped("segment_ids", segment_ids, batch, tokens))
    elif segment_ids is not None or segments is not None:
        raise InvalidGraph("segment_ids and segment_embedding go together")
    lengths = ir.full([batch], 0, INT32)
    if mask is not None:
        lengths = ir.equal(shaped("mask", mask, batch, tokens), 1).cast(INT32).sum(1)
    return [normalization.affine(ir.normalize(total, -1, epsilon), gamma, beta), lengths, total]


@contrib("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    ids: Tensor, *inputs: Tensor | None, epsilon: float = _EPSILON
) -> list[Tensor]:
    """After the ids come five tables and the mask, then the tables' scales and zero points."""
    if len(inputs) != 17:
        raise InvalidGraph(f"the operator takes 18 inputs, and has {len(inputs) + 1}")
    segment_ids, mask = inputs[0], inputs[6]
    tables: list[Tensor | None] = []
    for table, scale, zero in zip(inputs[1:6], inputs[7:12], inputs[12:], strict=True):
        if table is None:
            tables.append(None)
        elif scale is None or zero is None:
            raise InvalidGraph(f"the table {table} needs a scale and a zero point")
        else:
            tables.append(quantized.dequantize(table, per_tensor(scale), per_tensor(zero)))
    words, positions, segments, gamma, beta = tables
    return embed_layer_normalization(
        ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]
