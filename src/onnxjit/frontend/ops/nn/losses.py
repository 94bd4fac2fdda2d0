"""Classification losses."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import BOOL, INT64
from onnxjit.base.errors import InvalidArgument
from onnxjit.frontend.ops.nn.softmax import log_softmax
from onnxjit.frontend.ops.nn.window_geometry import fitted, spatial_axes
from onnxjit.frontend.ops.vision.interpolation import choose, is_inside
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor

_KNOWN_CLASS = ir.Check(InvalidArgument, "the label {value} is not one of {limit} classes")


@op("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    choose("reduction", reduction, ("none", "sum", "mean"))
    shape = [x.shape[axis] for axis in (0, *spatial_axes(x))]
    labels, classes = fitted("the labels", labels, shape).cast(INT64), x.shape[1]
    counts = ir.full(shape, True, BOOL) if ignore_index is None else ~ir.equal(labels, ignore_index)
    labels = ir.require(labels, ~counts | is_inside(labels, classes), _KNOWN_CLASS, classes)
    shares = ir.full(shape, 1, x.dtype)
    if weights is not None:
        shares = ir.take(fitted("the weights", weights, (classes,)), labels, 0)
    chosen = ir.reindex(x, shape, lambda sample, *rest: (sample, labels, *rest))
    losses = ir.where(counts, -chosen * shares, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / ir.where(counts, shares, 0).sum()


@op("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    logarithms = log_softmax(scores, axis=1)
    loss = negative_log_likelihood(
        logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [loss, logarithms]
