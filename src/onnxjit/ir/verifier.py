"""States which graphs are legal. A failure is a fault of ours, never of the model.

Every node must suit its primitive's role. Each primitive of `ir.primitives` also has an entry in
`SPECIFICATIONS`. Nothing here records a guard: sizes that only a guard makes equal are compared
by their hints.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxjit.base.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8, UINT32, UINT64, DType
from onnxjit.ir import dims
from onnxjit.ir.dims import AxisSymbol, Dim, Expression, hint
from onnxjit.ir.origins import Origins
from onnxjit.ir.primitives import (
    casts,
    elementwise,
    leaves,
    linalg,
    loops,
    nms,
    quantized,
    reductions,
    scans,
    scatters,
    sorting,
    trees,
    views,
)
from onnxjit.ir.printer import format_node
from onnxjit.ir.tensor import Primitive, Role, Tensor, topological

_REDUCERS = ("add", "multiply", "maximum", "minimum")


@dataclass(frozen=True)
class Specification:
    """What makes the nodes of one primitive legal."""

    check: Callable[..., None]  # Takes the node and then its inputs.
    inputs: int
    attributes: frozenset[str]  # A back end may add its own.
    is_variadic: bool  # Whether more than `inputs` are allowed.


SPECIFICATIONS: dict[Primitive, Specification] = {}


class _Illegal(Exception):
    pass


def verify(roots: Sequence[Tensor], origins: Origins, verified: set[Tensor] | None = None) -> None:
    """Raise `AssertionError` at the first illegal node. Skips `verified`, and adds to it."""
    verified = set() if verified is None else verified
    for tensor in topological(roots, verified.__contains__):
        if tensor in verified:
            continue
        try:
            _verify_node(tensor)
        except _Illegal as problem:
            text = format_node(tensor, [f"{x.dtype}{list(x.shape)}" for x in tensor.inputs])
            raise AssertionError(f"{problem}: {text}, from {origins.origin(tensor)}") from None
        verified.add(tensor)


def _verify_node(tensor: Tensor) -> None:
    shape, inputs, role = tensor.shape, tensor.inputs, tensor.op.role
    for size in shape:
        is_size = size >= 0 if type(size) is int else type(size) is Expression and hint(size) >= 0
        _require(is_size, "a size is not a Dim that is at least 0")
    if role is Role.SCALAR:
        _require(all(x.shape == shape for x in inputs), "an operand is not broadcast to the result")
    elif role is Role.ANCHOR:
        _require(bool(inputs), "an anchor has no input")
    if specification := SPECIFICATIONS.get(tensor.op):
        extra = len(inputs) - specification.inputs
        _require(
            extra == 0 or (extra > 0 and specification.is_variadic), "the number of inputs is wrong"
        )
        _require(specification.attributes.issubset(tensor.attrs), "an attribute is missing")
        specification.check(tensor, *inputs)


def _specifies(
    *primitives: Primitive, inputs: int, attributes: str = "", is_variadic: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(check: Callable[..., None]) -> Callable[..., None]:
        specification = Specification(check, inputs, frozenset(attributes.split()), is_variadic)
        SPECIFICATIONS.update(dict.fromkeys(primitives, specification))
        return check

    return register


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise _Illegal(problem)


def _require_type(dtype: DType, *tensors: Tensor) -> None:
    for x in tensors:
        if x.dtype is not dtype:
            raise _Illegal(f"{x} should have the type {dtype}")


def _require_shape(x: Tensor, shape: Iterable[Dim]) -> None:
    shape = tuple(shape)
    if x.shape != shape and views.hints(x.shape) != views.hints(shape):
        raise _Illegal(f"{x} should have the shape {list(views.hints(shape))}")


def _require_rank(rank: int, *tensors: Tensor) -> None:
    for x in tensors:
        if x.rank != rank:
            raise _Illegal(f"{x} should have the rank {rank}")


def _require_arithmetic(x: Tensor) -> None:
    _require(x.dtype.has_arithmetic, "the element type has no arithmetic")


def _require_axes(axes: Sequence[int], x: Tensor) -> None:
    in_order = [axis for axis in range(x.rank) if axis in axes]
    _require(list(axes) == in_order, "the axes are not the input's, in rising order")


def _require_index_over(entries: Iterable[Dim | None], x: Tensor) -> None:
    for entry in entries:
        for symbol in entry.symbols if isinstance(entry, Expression) else ():
            if isinstance(symbol, AxisSymbol) and symbol.axis >= x.rank:
                raise _Illegal(f"an index mentions an axis that {x} lacks")


def _require_index(
    entries: Sequence[Dim | None], into: Tensor, over: Tensor, positions: Sequence[Tensor]
) -> None:
    """An index into one tensor for each element of another. `positions` supply its Nones."""
    _require(len(entries) == into.rank, "the index does not have one entry for each axis")
    _require(entries.count(None) == len(positions), "the index does not match its positions")
    _require_index_over(entries, over)
    for x in positions:
        _require_type(INT64, x)
        _require(x.shape == over.shape, "positions are not broadcast")


def _without_axes(x: Tensor, axes: Sequence[int]) -> list[Dim]:
    return [size for axis, size in enumerate(x.shape) if axis not in axes]


def _with_size(x: Tensor, axis: int, size: Dim) -> list[Dim]:
    return [*x.shape[:axis], size, *x.shape[axis + 1 :]]


# Leaves


@_specifies(leaves.INPUT, inputs=0, attributes="source")
def _input(tensor: Tensor) -> None:
    """Any type and shape."""


@_specifies(leaves.CONSTANT, inputs=0, attributes="data")
def _constant(tensor: Tensor) -> None:
    array = tensor.attrs["data"].array
    _require_shape(tensor, array.shape)
    _require(array.dtype == tensor.dtype.numpy, "the array has another type")
    _require(not array.flags.writeable, "the array can be changed")


@_specifies(leaves.INDEX, inputs=0, attributes="value")
def _index(tensor: Tensor) -> None:
    _require_type(INT64, tensor)
    _require_index_over([tensor.attrs["value"]], tensor)


# Element-wise primitives


@_specifies(*elementwise.UNARY, inputs=1)
@_specifies(*elementwise.BINARY, inputs=2)
def _arithmetic(tensor: Tensor, x: Tensor, *others: Tensor) -> None:
    _require_type(x.dtype, *others)
    _require_type(BOOL if tensor.op in elementwise.COMPARISONS else x.dtype, tensor)
    _require(elementwise.is_defined_on(tensor.op, x.dtype), "it is not defined on this type")


@_specifies(elementwise.WHERE, inputs=3)
def _where(tensor: Tensor, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> None:
    _require_type(BOOL, condition)
    _require_type(tensor.dtype, chosen, otherwise)


@_specifies(elementwise.REQUIRE, inputs=2, attributes="check limit")
def _check(tensor: Tensor, x: Tensor, holds: Tensor) -> None:
    _require_type(x.dtype, tensor)
    _require_type(BOOL, holds)


@_specifies(casts.CAST, inputs=1)
def _cast(tensor: Tensor, x: Tensor) -> None:
    a, b = x.dtype, tensor.dtype
    is_plain = a.has_arithmetic and b.has_arithmetic
    is_step = casts.arithmetic_type(a) is b or casts.arithmetic_type(b) is a
    _require(is_plain or is_step, "a cast between these types takes several steps")


@_specifies(casts.BITCAST, inputs=1)
def _bitcast(tensor: Tensor, x: Tensor) -> None:
    _require(x.dtype.itemsize == tensor.dtype.itemsize, "the types differ in size")
    _require(BOOL not in (x.dtype, tensor.dtype), "a bool has no bits to read")


# Primitives that move elements


@_specifies(views.VIEW, inputs=1, attributes="source")
@_specifies(views.GATHER, inputs=2, attributes="source", is_variadic=True)
def _reindex(tensor: Tensor, x: Tensor, *positions: Tensor) -> None:
    _require_type(x.dtype, tensor)
    _require_index(tensor.attrs["source"], x, tensor, positions)


@_specifies(views.RESHAPE, inputs=1)
def _reshape(tensor: Tensor, x: Tensor) -> None:
    _require_type(x.dtype, tensor)
    before, after = (dims.product(views.hints(each.shape)) for each in (x, tensor))
    _require(before == after, "the number of elements changes")


@_specifies(views.PAD, inputs=2, attributes="before")
def _pad(tensor: Tensor, x: Tensor, filler: Tensor) -> None:
    before = tensor.attrs["before"]
    _require_type(x.dtype, tensor, filler)
    _require(filler.shape == tensor.shape, "the filler is not broadcast to the result")
    _require_rank(len(before), x, tensor)
    for start, size, whole in zip(*map(views.hints, (before, x.shape, tensor.shape)), strict=True):
        _require(0 <= start <= whole - size, "the input does not lie within the result")


@_specifies(views.CONCAT, inputs=1, attributes="axis", is_variadic=True)
def _concat(tensor: Tensor, *parts: Tensor) -> None:
    axis = tensor.attrs["axis"]
    _require_type(tensor.dtype, *parts)
    _require_rank(tensor.rank, *parts)
    _require_axes([axis], tensor)
    for part in parts:
        _require_shape(part, _with_size(tensor, axis, part.shape[axis]))
    _require_shape(tensor, _with_size(tensor, axis, sum(hint(x.shape[axis]) for x in parts)))


@_specifies(views.STORE, inputs=1)
def _same_type_and_shape(tensor: Tensor, x: Tensor) -> None:
    _require_type(x.dtype, tensor)
    _require_shape(tensor, x.shape)


@_specifies(scatters.SCATTER, inputs=2, attributes="target combine", is_variadic=True)
def _scatter(tensor: Tensor, x: Tensor, updates: Tensor, *positions: Tensor) -> None:
    _same_type_and_shape(tensor, x)
    _require_type(x.dtype, updates)
    _require_index(tensor.attrs["target"], x, updates, positions)
    if tensor.attrs["combine"] is not None:
        _require(tensor.attrs["combine"] in _REDUCERS, "it cannot combine in this way")
        _require_arithmetic(x)


# Anchors that work along axes


@_specifies(reductions.REDUCE, inputs=1, attributes="combine axes")
def _reduce(tensor: Tensor, x: Tensor) -> None:
    _require(tensor.attrs["combine"] in _REDUCERS, "it cannot combine in this way")
    _require_arithmetic(x)
    _require_type(x.dtype, tensor)
    _require_axes(tensor.attrs["axes"], x)
    _require_shape(tensor, _without_axes(x, tensor.attrs["axes"]))


@_specifies(reductions.SOFTMAX, reductions.LOG_SOFTMAX, inputs=1, attributes="axes")
@_specifies(reductions.NORMALIZE, inputs=1, attributes="axes epsilon center")
def _rescale(tensor: Tensor, x: Tensor) -> None:
    _same_type_and_shape(tensor, x)
    _require(x.dtype.is_float, "it is not defined on this type")
    _require_axes(tensor.attrs["axes"], x)


@_specifies(scans.SCAN, inputs=1, attributes="combine axis")
def _scan(tensor: Tensor, x: Tensor) -> None:
    combine = tensor.attrs["combine"]
    is_known = combine in ("add", "multiply") or (combine == "logaddexp" and x.dtype.is_float)
    _require(is_known, "it cannot combine in this way")
    _require_arithmetic(x)
    _same_type_and_shape(tensor, x)
    _require_axes([tensor.attrs["axis"]], x)


@_specifies(sorting.ARG_REDUCE, inputs=1, attributes="axis largest last")
def _arg_reduce(tensor: Tensor, x: Tensor) -> None:
    _require_arithmetic(x)
    _require_type(INT64, tensor)
    _require_axes([tensor.attrs["axis"]], x)
    _require_shape(tensor, _without_axes(x, [tensor.attrs["axis"]]))


@_specifies(sorting.TOP_K, inputs=1, attributes="axis largest")
def _top_k(tensor: Tensor, x: Tensor) -> None:
    axis = tensor.attrs["axis"]
    _require_arithmetic(x)
    _require_type(INT64, tensor)
    _require_axes([axis], x)
    _require_rank(x.rank, tensor)
    _require_shape(tensor, _with_size(x, axis, tensor.shape[axis]))
    _require(hint(tensor.shape[axis]) <= hint(x.shape[axis]), "it chooses more than there are")


# Matrix products and convolutions


def _require_product_types(tensor: Tensor, a: Tensor, b: Tensor) -> None:
    if tensor.op in (quantized.INTEGER_MATMUL, quantized.INTEGER_CONVOLUTION):
        _require_type(UINT8, a)
        _require_type(INT8, b)
        _require_type(INT32, tensor)
    else:
        _require_arithmetic(tensor)
        _require_type(tensor.dtype, a, b)


@_specifies(linalg.MATMUL, quantized.INTEGER_MATMUL, inputs=2)
def _matmul(tensor: Tensor, a: Tensor, b: Tensor) -> None:
    _require_product_types(tensor, a, b)
    _require(a.rank == b.rank >= 2, "the operands are not matrices of one rank")
    _require(a.shape[:-2] == b.shape[:-2], "the batch axes differ")
    *batch, m, k = a.shape
    _require_shape(b, (*batch, k, b.shape[-1]))
    _require_shape(tensor, (*batch, m, b.shape[-1]))


@_specifies(linalg.CONVOLUTION, inputs=2, attributes="window pads")
@_specifies(quantized.INTEGER_CONVOLUTION, inputs=2, attributes="window")
def _convolution(tensor: Tensor, x: Tensor, weights: Tensor) -> None:
    _require_product_types(tensor, x, weights)
    _require(x.rank == weights.rank >= 3, "the operands are not images and filters of one rank")
    batch, *sizes, channels = views.hints(x.shape)
    *kernel, group_channels, features = views.hints(weights.shape)
    strides, dilations = tensor.attrs["window"].strides, tensor.attrs["window"].dilations
    pads = [views.hints(pair) for pair in tensor.attrs.get("pads", [(0, 0)] * len(sizes))]
    covers = len(strides) == len(dilations) == len(pads) == len(sizes)
    _require(covers, "the window or the pads do not cover the spatial axes")
    _require(min(*strides, *dilations) >= 1, "a stride or a dilation is not positive")
    _require(min(map(min, pads)) >= 0, "a pad is negative")
    groups = channels // group_channels if group_channels else 1
    is_grouped = groups * group_channels == channels and groups > 0 and features % groups == 0
    _require(is_grouped, "the channels or the features do not fall into groups")
    positions = [
        (size + sum(pad) - (taps - 1) * dilation - 1) // stride + 1
        for size, pad, taps, stride, dilation in zip(
            sizes, pads, kernel, strides, dilations, strict=True
        )
    ]
    _require_shape(tensor, (batch, *positions, features))


@_specifies(quantized.BLOCK_MATMUL, inputs=4, attributes="bits int8")
def _block_matmul(
    tensor: Tensor, a: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor
) -> None:
    bits = tensor.attrs["bits"]
    _require(bits in (2, 4, 8), "a weight does not have 2, 4 or 8 bits")
    _require_type(FLOAT32, tensor, a, scales)
    _require_type(UINT8, packed)
    _require_rank(2, a)
    _require_rank(3, packed)
    m, (n, blocks, block_bytes) = a.shape[0], packed.shape
    _require_shape(a, (m, blocks * block_bytes * (8 // bits)))
    _require_shape(scales, (n, blocks))
    _require_shape(zero_points, (n, blocks))
    _require_shape(tensor, (m, n))


@_specifies(linalg.ATTENTION, inputs=3, attributes="steps drop_nan", is_variadic=True)
def _attention(tensor: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> None:
    _require_type(FLOAT32, tensor, query, key, value)
    _require(query.rank == value.rank >= 2, "the operands are not matrices of one rank")
    *batch, queries, head_dim = query.shape
    keys, value_dim = value.shape[-2:]
    _require_shape(key, (*batch, keys, head_dim))
    _require_shape(value, (*batch, keys, value_dim))
    _require_shape(tensor, (*batch, queries, value_dim))
    for x in others:
        _require_shape(x, (*batch, queries, keys))
    for step in tensor.attrs["steps"]:
        _require(step.op.role is Role.SCALAR, "a step is not element-wise")
        numbers = (number for number in step.operands if number is not None)
        are_there = all(3 <= number < len(tensor.inputs) for number in numbers)
        _require(are_there, "a step reads an operand that is not there")


# Other anchors


@_specifies(nms.NON_MAX_SUPPRESSION, inputs=5, attributes="room")
def _non_max_suppression(
    tensor: Tensor,
    boxes: Tensor,
    scores: Tensor,
    eligible: Tensor,
    limit: Tensor,
    max_overlap: Tensor,
) -> None:
    _require_type(FLOAT32, boxes, scores, max_overlap)
    _require_type(BOOL, eligible)
    _require_type(INT64, tensor, limit)
    _require_rank(0, limit, max_overlap)
    _require_rank(3, scores)
    images, classes, count = scores.shape
    _require_shape(boxes, (images, count, 4))
    _require_shape(eligible, scores.shape)
    _require_shape(tensor, [1 + images * classes * (tensor.attrs["room"] + 1)])


@_specifies(trees.FOREST, inputs=5, attributes="combine column_bits deepest")
def _forest(
    tensor: Tensor, keys: Tensor, records: Tensor, depths: Tensor, starts: Tensor, weights: Tensor
) -> None:
    _require(tensor.attrs["combine"] in ("add", "maximum"), "it cannot combine in this way")
    _require(keys.dtype in (UINT32, UINT64), "the keys are not unsigned words")
    _require_type(keys.dtype, records)
    _require_type(INT32, depths, starts)
    _require_type(weights.dtype, tensor)
    _require_rank(2, tensor, keys, records, weights)
    _require_rank(1, depths)
    _require_shape(records, (records.shape[0], 2))
    _require_shape(starts, weights.shape[:1])
    _require_shape(tensor, (keys.shape[0], tensor.shape[1]))


# Loops


@_specifies(loops.CARRIED, inputs=0, attributes="tag position")
def _carried(tensor: Tensor) -> None:
    if tensor.attrs["position"] is None:
        _require_type(INT64, tensor)
        _require_rank(0, tensor)


@_specifies(loops.LOOP, inputs=0, attributes="tag trips states while_state", is_variadic=True)
def _loop(tensor: Tensor, *inputs: Tensor) -> None:
    states, tested = tensor.attrs["states"], tensor.attrs["while_state"]
    _require(0 <= 2 * states <= len(inputs), "a state lacks its first or its next value")
    parts = loops.LoopParts.of(tensor)
    for initial, following in zip(parts.initial, parts.following, strict=True):
        _same_type_and_shape(following, initial)
    if tested is not None:
        _require(0 <= tested < states, "it tests a state that is not there")
        _require_type(BOOL, parts.initial[tested])
        _require(hint(parts.initial[tested].size) == 1, "the condition is not one value")
        _require(not parts.stacked, "a loop that may end early stacks values")


@_specifies(loops.RESULT, inputs=1, attributes="position")
def _result(tensor: Tensor, loop: Tensor) -> None:
    _require(loop.op is loops.LOOP, "it does not read a loop")
    parts, position = loops.LoopParts.of(loop), tensor.attrs["position"]
    values = [*parts.initial, *parts.stacked]
    _require(0 <= position < len(values), "the loop has no such result")
    trips = [] if position < len(parts.initial) else [loop.attrs["trips"]]
    _require_type(values[position].dtype, tensor)
    _require_shape(tensor, (*trips, *values[position].shape))
