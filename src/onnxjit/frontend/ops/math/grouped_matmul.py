"""GroupedMatMul: each row is multiplied by the matrices that it picks."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import Fail, InvalidArgument
from onnxjit.frontend.ops.nn.window_geometry import fitted
from onnxjit.frontend.ops.vision.interpolation import is_inside
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor

_KNOWN_GROUP = ir.Check(InvalidArgument, "the index {value} is not one of {limit} groups")
_TILE_ROWS = 48
# With fewer picks for each group, tiles would be mostly empty.
_MIN_PICKS = 8


@op("GroupedMatMul", since=29)
def grouped_matmul(
    x: Tensor, weights: Tensor, indices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    if (x.rank, weights.rank, indices.rank) != (2, 3, 2):
        raise Fail(f"{x}, the weights {weights} and the indices {indices} need ranks 2, 3 and 2")
    weights = weights.transposed if transB else weights
    (groups, k, n), rows = weights.shape, indices.shape[0]
    x, indices = fitted("the input", x, (rows, k)), indices.cast(INT64)
    indices = ir.require(indices, is_inside(indices, groups), _KNOWN_GROUP, groups)
    if indices.size > _MIN_PICKS * groups:
        y = _in_tiles(x, weights, indices, bool(transB))
    else:
        y = (x.reshape((rows, 1, k, 1)) * ir.take(weights, indices, 0)).sum(2)
    return y if bias is None else y + ir.take(fitted("bias", bias, (groups, n)), indices, 0)


def _in_tiles(x: Tensor, weights: Tensor, indices: Tensor, transposed: bool) -> Tensor:
    """Sort the picks into tiles of one group each, so that a matrix is read once for a tile."""
    groups, picks = weights.shape[0], indices.size
    chosen = indices.reshape((picks,))
    members = ir.equal(chosen.unsqueeze(1), ir.arange(groups)).cast(INT64)
    # Each group gets as many whole tiles as its picks fill.
    seen = ir.scan("add", members, 0)
    needed = (seen.at(0, picks - 1) + (_TILE_ROWS - 1)) / _TILE_ROWS
    ends = ir.scan("add", needed, 0)
    # A pick's row among all tiles: its group's first row, plus its rank within the group.
    ranks = ir.reindex(seen, (picks,), lambda pick: (pick, chosen)) - 1
    destinations = ir.take(ends - needed, chosen, 0) * _TILE_ROWS + ranks
    tiles = picks // _TILE_ROWS + groups
    # The group of each tile, and the row of `x` for each row of a tile.
    owners = (ends <= ir.arange(tiles).unsqueeze(1)).cast(INT64).sum(1)
    rows = ir.from_index((picks,), lambda pick: pick // indices.shape[1])
    sources = ir.scatter(ir.full((tiles * _TILE_ROWS,), 0, INT64), rows, lambda _: [destinations])

    def multiply(tile: Tensor, _: Sequence[Tensor]) -> ir.Iteration:
        left = ir.take(x, ir.take(sources.reshape((tiles, _TILE_ROWS)), tile, 0), 0)
        # The matrix is copied in the order in which it is stored.
        matrix = ir.take(weights.transposed if transposed else weights, ir.take(owners, tile, 0), 0)
        return ir.Iteration(
            [], [(matrix @ left.transposed).transposed if transposed else left @ matrix]
        )

    [products] = ir.loop(tiles, [], multiply).stacked
    products = products.reshape((tiles * _TILE_ROWS, weights.shape[2]))
    return ir.take(products, destinations.reshape(indices.shape), 0)
