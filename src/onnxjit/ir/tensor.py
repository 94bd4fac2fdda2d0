"""The one node type of the IR, and walks over graphs of it."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from onnxjit.base.dtypes import Array, DType
from onnxjit.base.errors import InvalidGraph
from onnxjit.ir.dims import Dim, Expression, Shape, hint, is_static, product

Operand: TypeAlias = "Tensor | Dim | float"
Axes: TypeAlias = int | Sequence[int] | None

# A folded constant may be this large, or this many times larger than its largest operand.
_FOLD_ELEMENTS = 1 << 20
_FOLD_GROWTH = 16
# The same for all that folding reads or makes, against the largest stored constant behind it.
# So neither a huge broadcast nor repeated doubling lets a small file keep a load busy.
_MODEST_ELEMENTS = 1 << 24
_MODEST_GROWTH = 256


class Role(enum.Enum):
    """How a primitive takes part in a kernel."""

    LEAF = enum.auto()  # Already in memory.
    VIEW = enum.auto()  # Changes only the index at which its first input is read.
    SCALAR = enum.auto()  # Computes one element from the same element of its inputs.
    ANCHOR = enum.auto()  # Brings its own loops; a kernel has at most one.
    STORED = enum.auto()  # Always gets a buffer, and is scheduled by a rule of its own.


@dataclass(frozen=True, eq=False)
class Primitive:
    """An operation of the IR. Its meaning is `evaluate`, or else `expand`."""

    name: str
    role: Role
    # (node, *input arrays) -> array
    evaluate: Callable[..., Any] | None = None
    # node -> the same value in simpler primitives
    expand: Callable[[Tensor], Tensor] | None = None
    # Inputs that an anchor reads many times, so they are views of memory, never computed in place.
    in_memory: tuple[int, ...] = ()
    # Whether an anchor yields each element once, so that its consumers can run in its loops.
    takes_epilogue: bool = True

    def __repr__(self) -> str:
        return self.name


class Tensor:
    """An immutable value in a graph. Equal structure means the same object, so `is` compares.

    Operators broadcast as NumPy's do, but never convert: both sides have one type, and a Python
    number or a `Dim` takes the type of the other side. Use `ir.equal` to compare elements.
    """

    __slots__ = (
        "__weakref__",
        "attrs",
        "dtype",
        "foldable",
        "inputs",
        "op",
        "shape",
        "source_size",
    )
    __array_ufunc__ = None

    op: Primitive
    inputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    dtype: DType
    shape: Shape
    foldable: bool  # Depends on constants only, and is small enough to compute ahead.
    source_size: int  # Of the largest stored constant that a foldable tensor comes from.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{[hint(dim) for dim in self.shape]}"

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no truth value; test `is None`, or read it with item()")

    def axis(self, axis: int, *, extra: int = 0) -> int:
        """Resolve a possibly negative axis, of this tensor or of one with `extra` more axes."""
        rank = self.rank + extra
        if not -rank <= axis < rank:
            raise InvalidGraph(f"axis {axis} is outside [{-rank}, {rank - 1}] for {self}")
        return axis % rank

    def axes(self, axes: Axes) -> tuple[int, ...]:
        """Resolve axes into rising order. None means all of them."""
        if axes is None:
            return tuple(range(self.rank))
        return tuple(sorted({self.axis(a) for a in ([axes] if isinstance(axes, int) else axes)}))

    def with_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """The same operation on other inputs of the same shapes."""
        if self.op is views.VIEW:
            return views.view(inputs[0], self.shape, self.attrs["source"])
        if self.op is views.RESHAPE:
            return views.reshape(inputs[0], self.shape)
        return node(self.op, inputs, self.dtype, self.shape, **self.attrs)

    # Values that the trace needs. Each may record guards or end the region: see `shape_values`.

    def dims(self) -> list[Dim]:
        """The integer elements in row-major order, symbolic where they can be. For sizes."""
        return shape_values.read_dims(self)

    def dim(self) -> Dim:
        return shape_values.only(self, self.dims())

    def array(self) -> Array:
        """The exact elements. The plan then serves these values only: for axes and flags."""
        return shape_values.read_array(self)

    def ints(self) -> list[int]:
        return [int(value) for value in self.array().flat]

    def item(self) -> Any:
        return shape_values.only(self, self.array().ravel().tolist())

    # Views

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        return views.reshape(self, shape)

    def permute(self, order: Sequence[int]) -> Tensor:
        return views.permute(self, order)

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permute(order)

    @property
    def transposed(self) -> Tensor:
        """The last two axes swapped."""
        return self.move_axis(-1, -2)

    def broadcast(self, shape: Sequence[Dim]) -> Tensor:
        return views.broadcast(self, shape)

    def unsqueeze(self, axis: int) -> Tensor:
        axis = self.axis(axis, extra=1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def slice(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
        return views.slice_axis(self, axis, start, size, step)

    def at(self, axis: int, position: Dim) -> Tensor:
        """Take one position along `axis`, and drop that axis."""
        axis = self.axis(axis)
        return self.slice(axis, position, 1).reshape(self.shape[:axis] + self.shape[axis + 1 :])

    # Arithmetic

    def cast(self, dtype: DType) -> Tensor:
        return casts.cast(self, dtype)

    def bitcast(self, dtype: DType) -> Tensor:
        return casts.bitcast(self, dtype)

    def sum(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.reduce("add", self, axes, keepdims=keepdims)

    def prod(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.reduce("multiply", self, axes, keepdims=keepdims)

    def max(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.reduce("maximum", self, axes, keepdims=keepdims)

    def min(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.reduce("minimum", self, axes, keepdims=keepdims)

    def mean(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        count = product(self.shape[axis] for axis in self.axes(axes))
        return self.sum(axes, keepdims=keepdims) / count

    def __matmul__(self, other: Tensor) -> Tensor:
        return linalg.matmul(self, other)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.ADD, self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.ADD, other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.MULTIPLY, self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.DIVIDE, other, self)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.AND, self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.OR, self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.XOR, self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.SHIFT_LEFT, self, other)

    def __rlshift__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.SHIFT_LEFT, other, self)

    def __rshift__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.SHIFT_RIGHT, self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.LESS, self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.LESS_EQUAL, self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.LESS, other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise.apply(elementwise.LESS_EQUAL, other, self)

    def __neg__(self) -> Tensor:
        return elementwise.apply(elementwise.NEGATE, self)

    def __abs__(self) -> Tensor:
        return elementwise.apply(elementwise.ABS, self)

    def __invert__(self) -> Tensor:
        return elementwise.apply(elementwise.NOT, self)


_interned: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()


def node(
    op: Primitive, inputs: Iterable[Tensor], dtype: DType, shape: Iterable[Dim], **attrs: Any
) -> Tensor:
    """Return the node with this structure. Attributes are hashable; `Dim`s may sit in tuples."""
    inputs, shape = tuple(inputs), tuple(shape)
    key = (op, tuple(map(id, inputs)), dtype, shape, *sorted(attrs.items()))
    result = _interned.get(key)
    if result is None:
        result = Tensor()
        result.op, result.inputs, result.attrs = op, inputs, attrs
        result.dtype, result.shape = dtype, shape
        result.source_size = max((x.source_size for x in inputs), default=0)
        if op is leaves.CONSTANT:
            result.source_size = attrs["data"].array.size
        result.foldable = _is_foldable(result)
        # Only now, since other threads look here too.
        result = _interned.setdefault(key, result)
    return result


def _is_foldable(tensor: Tensor) -> bool:
    if tensor.op.role is Role.LEAF:
        return tensor.op is leaves.CONSTANT
    if not (tensor.op.evaluate or tensor.op.expand) or not all(x.foldable for x in tensor.inputs):
        return False
    if not is_static(tensor.shape) or _mentions_sizes(tuple(tensor.attrs.values())):
        return False
    if tensor.op is views.VIEW:
        return True
    if not all(within_fold_limit(x, tensor.source_size) for x in (tensor, *tensor.inputs)):
        return False
    largest = max((hint(views.base(x).size) for x in tensor.inputs), default=0)
    return hint(tensor.size) <= max(_FOLD_ELEMENTS, _FOLD_GROWTH * largest)


def within_fold_limit(tensor: Tensor, source_size: int) -> bool:
    return math.prod(map(hint, tensor.shape)) <= max(_MODEST_ELEMENTS, _MODEST_GROWTH * source_size)


def _mentions_sizes(value: Any) -> bool:
    if isinstance(value, Expression):
        return any(symbol not in leaves.AXES for symbol in value.symbols)
    return isinstance(value, tuple) and any(map(_mentions_sizes, value))


def topological(
    roots: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda _: False
) -> list[Tensor]:
    """List the nodes under `roots`, inputs first. A node that meets `stop` ends the descent."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, finished = stack.pop()
        if finished:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            if not stop(tensor):
                stack.extend((x, False) for x in reversed(tensor.inputs) if x not in seen)
    return order


# The methods above are shorthand for functions of these modules, which build on this one.
from onnxjit.ir.analysis import shape_values  # noqa: E402
from onnxjit.ir.primitives import casts, elementwise, leaves, linalg, reductions, views  # noqa: E402
