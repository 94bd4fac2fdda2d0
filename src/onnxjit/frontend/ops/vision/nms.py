"""NonMaxSuppression, which keeps the best of each cluster of overlapping boxes."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import BOOL, FLOAT32, INT64, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives.nms import suppress

_OVERLAP_IN_RANGE = ir.Check(InvalidArgument, "iou_threshold must be in [0, 1]")


def _list_picks(picks: Tensor, count: Tensor, row_sizes: Tensor) -> Tensor:
    """[image, class, box] for each position in the scores."""
    positions = picks.slice(0, 1, count.dim()).unsqueeze(1)
    image_size, class_size = row_sizes.at(0, 0), row_sizes.at(0, 1)
    image, row = positions / image_size, positions / class_size
    label = row - image * (image_size / class_size)
    return ir.concat([image, label, positions - row * class_size], 1)


@op("NonMaxSuppression", since=10, then=_list_picks)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> list[Tensor]:
    if center_point_box not in (0, 1):
        raise InvalidGraph(f"center_point_box must be 0 or 1, not {center_point_box}")
    shape = (*scores.shape[::2], 4)
    if not (scores.rank == boxes.rank == 3 and all(map(dims.same, boxes.shape, shape))):
        raise InvalidArgument(
            f"the boxes {boxes} and the scores {scores} are not "
            "[batch, boxes, 4] and [batch, classes, boxes]"
        )
    _, classes, count = scores.shape
    limit = _scalar("max_output_boxes_per_class", max_output_boxes_per_class, INT64)
    room = dims.minimum(count, min(max(limit.item(), 0), 1 << 40)) if limit.foldable else count
    max_overlap = _scalar("iou_threshold", iou_threshold, FLOAT32)
    limit = ir.require(limit, (max_overlap >= 0) & (max_overlap <= 1), _OVERLAP_IN_RANGE)
    eligible = ir.full(scores.shape, True, BOOL)
    if score_threshold is not None:
        eligible = scores > _scalar("score_threshold", score_threshold, FLOAT32)
    corners = _corners(boxes.broadcast(shape), center_point_box)
    picks = suppress(corners, scores, eligible, limit, max_overlap, room)
    return [picks, picks.at(0, 0), ir.from_dims([classes * count, count])]


def _scalar(name: str, value: Tensor | None, dtype: DType) -> Tensor:
    if value is None:
        return ir.constant(0, dtype)
    if not dims.same(value.size, 1):
        raise InvalidArgument(f"{name} must be one value, not {value}")
    return value.reshape(())


def _corners(boxes: Tensor, centered: int) -> Tensor:
    """Each box as its low corner and then its high one."""
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2, 2)
    if centered:
        first, second = first - second / 2, first + second / 2
    return ir.concat([ir.minimum(first, second), ir.maximum(first, second)], 2)
