"""Operators that regroup, reorder or repeat all the elements of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.tensor.generators import read_sizes
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor
from onnxjit.ir.dims import product, same
from onnxjit.ir.primitives.views import hints


@op("Reshape", since=5, widen=False)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    if shape.rank != 1:
        raise InvalidArgument(f"the shape must be a list of sizes, not {shape}")
    return _reshape(x, shape.dims(), copy_zeros=not allowzero)


@op("Reshape", widen=False)
def reshape_by_attribute(
    x: Tensor, *, shape: Sequence[int] = (), consumed_inputs: Sequence[int] = ()
) -> Tensor:
    """`consumed_inputs` was a hint for reusing memory, and never changed a result."""
    return _reshape(x, shape, copy_zeros=True)


def _reshape(x: Tensor, wanted: Sequence[Dim], *, copy_zeros: bool) -> Tensor:
    def failure(reason: str) -> Fail:
        return Fail(f"cannot reshape {x} to {list(hints(wanted))}: {reason}")

    shape = list(wanted)
    for axis, size in enumerate(wanted):
        # A size that is this very axis means the same whether or not it is 0, and needs no guard.
        if copy_zeros and (size,) != x.shape[axis : axis + 1] and not size:
            if axis >= x.rank:
                raise failure(f"there is no axis {axis} for the 0 to copy")
            shape[axis] = x.shape[axis]
    inferred = [axis for axis, size in enumerate(shape) if size < 0]
    if not inferred:
        return x.reshape(shape)
    axis = inferred[0]
    if len(inferred) > 1 or not same(shape[axis], -1):
        raise failure("the only negative size allowed is a single -1")
    # Cancelling equal sizes keeps the quotient a polynomial, and defined for an empty batch.
    left, others = list(x.shape), []
    for size in shape[:axis] + shape[axis + 1 :]:
        if size in left and (size != 0 or copy_zeros):
            left.remove(size)
        else:
            others.append(size)
    total, known = product(left), product(others)
    if not known or total % known:
        raise failure("no size fits in place of the -1")
    shape[axis] = total // known
    return x.reshape(shape)


@op("Flatten", widen=False)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@op("Squeeze", since=13, widen=False)
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_by_attribute(x, axes=None if axes is None else axes.ints())


@op("Squeeze", widen=False)
def squeeze_by_attribute(x: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    dropped = [axis for axis in x.axes(axes) if same(x.shape[axis], 1)]
    if axes is not None and len(dropped) != len(x.axes(axes)):
        raise Fail(f"cannot squeeze the axes {list(axes)} of {x}: each must have the size 1")
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    return ir.reindex(
        x,
        [x.shape[axis] for axis in kept],
        lambda *index: [0 if a in dropped else index[kept.index(a)] for a in range(x.rank)],
    )


@op("Unsqueeze", since=13, widen=False)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze_by_attribute(x, axes=axes.ints())


@op("Unsqueeze", widen=False)
def unsqueeze_by_attribute(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    added = {x.axis(axis, extra=len(axes)) for axis in axes}
    if len(added) != len(axes):
        raise InvalidArgument(f"{list(axes)} names an axis twice")
    sizes = iter(x.shape)
    return x.reshape([1 if axis in added else next(sizes) for axis in range(x.rank + len(added))])


@op("Transpose", widen=False)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.rank)) if perm is None else perm))


@op("Expand", since=8, widen=False)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(ir.broadcast_shapes(x.shape, read_sizes(shape)))


@op("Tile", since=6, widen=False)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = read_sizes(repeats)
    if len(counts) != x.rank:
        raise InvalidArgument(f"{x} needs {x.rank} repeats, not {len(counts)}")
    return _tile(x, counts)


@op("Tile", widen=False)
def tile_one_axis(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    [count], repeated = read_sizes(tiles.reshape(())), x.axis(int(axis.item()))
    return _tile(x, [count if each == repeated else 1 for each in range(x.rank)])


def _tile(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    pairs = list(zip(counts, x.shape, strict=True))
    single = x.reshape([each for size in x.shape for each in (1, size)])
    copies = single.broadcast([each for pair in pairs for each in pair])
    return copies.reshape([count * size for count, size in pairs])


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    if mode not in ("DCR", "CRD"):
        raise InvalidGraph(f'the mode must be "DCR" or "CRD", not "{mode}"')
    if blocksize < 1:
        raise InvalidGraph(f"blocksize must be positive, not {blocksize}")
    if x.rank != 4:
        raise InvalidArgument(f"expected [batch, channels, height, width], and got {x}")


@op("DepthToSpace", widen=False)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    if depth % blocksize**2:
        raise InvalidArgument(f"the channels of {x} do not fill blocks of {blocksize}x{blocksize}")
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        blocks = x.reshape((batch, *block, channels, height, width)).move_axis(3, 1)
    else:
        blocks = x.reshape((batch, channels, *block, height, width))
    spread = blocks.permute((0, 1, 4, 2, 5, 3))
    return spread.reshape((batch, channels, height * blocksize, width * blocksize))


@op("SpaceToDepth", widen=False)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    if height % blocksize or width % blocksize:
        raise InvalidArgument(f"{x} does not divide into blocks of {blocksize}x{blocksize}")
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape((batch, channels, rows, blocksize, columns, blocksize))
    stacked = blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return stacked.reshape((batch, channels * blocksize**2, rows, columns))
