"""The one node type of the IR, and walks over graphs of it."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from onnxjit.base.dtypes import Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.ir.dims import AxisSymbol, Dim, Expression, Shape, hint, is_static, product

Operand: TypeAlias = "Tensor | Dim | float"
"""A tensor, or a number or `Dim` that takes the element type of the tensor beside it."""
Axes: TypeAlias = int | Sequence[int] | None
T = TypeVar("T")

# A folded constant may be this large, or this many times larger than its largest operand.
_FOLD_ELEMENTS = 1 << 20
_FOLD_GROWTH = 16
# The same for all that folding reads or makes, against the largest stored constant behind it.
# So neither a huge broadcast nor repeated doubling lets a small file keep a load busy.
_FOLD_WORK_ELEMENTS = 1 << 24
_FOLD_WORK_GROWTH = 256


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
    # Whether it shows its one input at an index that depends on no data.
    is_plain_view: bool = False
    # Whether folding it costs no memory, so that no limit on size applies.
    folds_at_any_size: bool = False
    # (node, inputs, shape) -> the same operation on those, if it may merge with its new inputs.
    rebuild: Callable[[Tensor, Sequence[Tensor], Shape], Tensor] | None = None

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Operations:
    """The functions that `Tensor`'s methods are shorthand for.

    They are written with tensors, so this module cannot import them. The package's `__init__`,
    which Python runs before any use of this module, hands them to `bind_operations`.
    """

    apply_named: Callable[[str, *tuple[Operand, ...]], Tensor]
    bitcast: Callable[[Tensor, DType], Tensor]
    broadcast: Callable[[Tensor, Sequence[Dim]], Tensor]
    cast: Callable[[Tensor, DType], Tensor]
    matmul: Callable[[Tensor, Tensor], Tensor]
    permute: Callable[[Tensor, Sequence[int]], Tensor]
    read_array: Callable[[Tensor], Array]
    read_dims: Callable[[Tensor], list[Dim]]
    reduce: Callable[[str, Tensor, Axes, bool], Tensor]
    reshape: Callable[[Tensor, Sequence[Dim]], Tensor]
    slice_axis: Callable[[Tensor, int, Dim, Dim, Dim], Tensor]


_operations: Operations


def bind_operations(operations: Operations) -> None:
    global _operations
    _operations = operations


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An immutable value in a graph. Equal structure means the same object, so `is` compares.

    Get one as an operator's input, or from a function such as `constant`; do not call this class.

    The operators `+ - * / @ & | ^ << >> < <= > >= ~` and `abs` broadcast as NumPy's do, but never
    convert: both sides have one type, and a Python number or a `Dim` takes the type of the other
    side. Integers wrap, and `/` rounds them toward zero. Floats narrower than float32 and integers
    narrower than a byte need a `cast` first. `==` compares objects: use `equal` for elements.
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
    """The primitive that computes it."""
    inputs: tuple[Tensor, ...]
    """The primitive's operands."""
    attrs: Mapping[str, Any]
    """The primitive's other parameters, by name. Read-only."""
    dtype: DType
    """The element type."""
    shape: Shape
    """The size of each axis."""
    foldable: bool
    """Whether it depends on constants only, and is small enough to compute ahead."""
    source_size: int
    """The number of elements in the largest stored constant that it comes from."""

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{[hint(dim) for dim in self.shape]}"

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no truth value; test `is None`, or read it with item()")

    def axis(self, axis: int, *, extra: int = 0) -> int:
        """Resolve a possibly negative axis, of this tensor or of one with `extra` more axes.

        Raises `InvalidGraph` if there is no such axis.
        """
        rank = self.rank + extra
        if not -rank <= axis < rank:
            raise InvalidGraph(f"axis {axis} is outside [{-rank}, {rank - 1}] for {self}")
        return axis % rank

    def axes(self, axes: Axes) -> tuple[int, ...]:
        """Resolve one axis or several into rising order, without repeats. None means all."""
        if axes is None:
            return tuple(range(self.rank))
        return tuple(sorted({self.axis(a) for a in ([axes] if isinstance(axes, int) else axes)}))

    def with_inputs(self, inputs: Sequence[Tensor], shape: Shape | None = None) -> Tensor:
        """The same operation on other inputs. If their shapes differ, give the result's `shape`."""
        shape = self.shape if shape is None else shape
        if self.op.rebuild is not None:
            return self.op.rebuild(self, inputs, shape)
        return node(self.op, inputs, self.dtype, shape, **self.attrs)

    # Values that the trace needs. Each may record guards or end the region: see `shape_values`.

    def dims(self) -> list[Dim]:
        """The elements in row-major order, as sizes. Floats round toward zero.

        They stay symbolic where they can, so one plan serves many values.
        """
        return _operations.read_dims(self)

    def dim(self) -> Dim:
        """As `dims`, for a tensor of one element. Raises `InvalidArgument` for any other."""
        return self._only(self.dims())

    def array(self) -> Array:
        """The exact elements, for axes and flags. Do not write to the array.

        Unless the tensor is a constant, the plan then serves these values only.
        """
        return _operations.read_array(self)

    def ints(self) -> list[int]:
        """As `array`, but as Python integers in row-major order."""
        return [int(value) for value in self.array().flat]

    def item(self) -> Any:
        """As `array`, for the one element of a tensor. Raises `InvalidArgument` for any other."""
        return self._only(self.array().ravel().tolist())

    def _only(self, values: Sequence[T]) -> T:
        if len(values) != 1:
            raise InvalidArgument(f"expected a single value, and got {self}")
        return values[0]

    # Views

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """The same elements in row-major order, as `shape`. There is no size -1.

        Raises `Fail` if the number of elements differs.
        """
        return _operations.reshape(self, shape)

    def permute(self, order: Sequence[int]) -> Tensor:
        """Reorder the axes: the result's axis `i` is this tensor's `order[i]`, counted from 0."""
        return _operations.permute(self, order)

    def move_axis(self, source: int, destination: int) -> Tensor:
        """Move the axis `source` to `destination`. The others keep their order."""
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permute(order)

    @property
    def transposed(self) -> Tensor:
        """The last two axes swapped."""
        return self.move_axis(-1, -2)

    def broadcast(self, shape: Sequence[Dim]) -> Tensor:
        """Repeat along axes of size 1 and new leading axes. Raises `Fail` if that cannot fit."""
        return _operations.broadcast(self, shape)

    def unsqueeze(self, axis: int) -> Tensor:
        """Insert an axis of size 1, which becomes the result's `axis`."""
        axis = self.axis(axis, extra=1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def slice(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
        """Take `size` elements along `axis`, from `start` on and `step` apart.

        `step` may be negative, and `start` may not. Raises `Fail` if an element is missing.
        """
        return _operations.slice_axis(self, axis, start, size, step)

    def at(self, axis: int, position: Dim) -> Tensor:
        """Take one position along `axis`, counted from 0, and drop that axis."""
        axis = self.axis(axis)
        return self.slice(axis, position, 1).reshape(self.shape[:axis] + self.shape[axis + 1 :])

    # Arithmetic

    def cast(self, dtype: DType) -> Tensor:
        """Convert to `dtype`, rounding once and to the nearest value.

        Integers wrap. On its way to an integer, a float rounds toward zero and saturates, and NaN
        becomes 0. Strings and complex numbers raise `Unsupported`.
        """
        return _operations.cast(self, dtype)

    def bitcast(self, dtype: DType) -> Tensor:
        """Read the bytes of each element as `dtype`, which must have the same size in memory."""
        return _operations.bitcast(self, dtype)

    def sum(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The sum along `axes`, or all axes, in any order. `keepdims` leaves them with size 1."""
        return _operations.reduce("add", self, axes, keepdims)

    def prod(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `sum`, for the product."""
        return _operations.reduce("multiply", self, axes, keepdims)

    def max(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `sum`, for the largest element. NaN wins, and no elements give the type's lowest."""
        return _operations.reduce("maximum", self, axes, keepdims)

    def min(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `sum`, for the smallest element. NaN wins, and no elements give the type's highest."""
        return _operations.reduce("minimum", self, axes, keepdims)

    def mean(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The `sum` divided by the number of its terms, in the type of this tensor."""
        count = product(self.shape[axis] for axis in self.axes(axes))
        return self.sum(axes, keepdims=keepdims) / count

    def __matmul__(self, other: Tensor) -> Tensor:
        return _operations.matmul(self, other)

    def __add__(self, other: Operand) -> Tensor:
        return _operations.apply_named("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return _operations.apply_named("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return _operations.apply_named("subtract", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return _operations.apply_named("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return _operations.apply_named("multiply", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return _operations.apply_named("multiply", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return _operations.apply_named("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _operations.apply_named("divide", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return _operations.apply_named("and", self, other)

    def __rand__(self, other: Operand) -> Tensor:
        return _operations.apply_named("and", other, self)

    def __or__(self, other: Operand) -> Tensor:
        return _operations.apply_named("or", self, other)

    def __ror__(self, other: Operand) -> Tensor:
        return _operations.apply_named("or", other, self)

    def __xor__(self, other: Operand) -> Tensor:
        return _operations.apply_named("xor", self, other)

    def __rxor__(self, other: Operand) -> Tensor:
        return _operations.apply_named("xor", other, self)

    def __lshift__(self, other: Operand) -> Tensor:
        return _operations.apply_named("shift_left", self, other)

    def __rlshift__(self, other: Operand) -> Tensor:
        return _operations.apply_named("shift_left", other, self)

    def __rshift__(self, other: Operand) -> Tensor:
        return _operations.apply_named("shift_right", self, other)

    def __rrshift__(self, other: Operand) -> Tensor:
        return _operations.apply_named("shift_right", other, self)

    def __lt__(self, other: Operand) -> Tensor:
        return _operations.apply_named("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return _operations.apply_named("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return _operations.apply_named("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return _operations.apply_named("less_equal", other, self)

    def __neg__(self) -> Tensor:
        return _operations.apply_named("negate", self)

    def __abs__(self) -> Tensor:
        return _operations.apply_named("abs", self)

    def __invert__(self) -> Tensor:
        return _operations.apply_named("not", self)


_interned: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()


def node(
    op: Primitive, inputs: Iterable[Tensor], dtype: DType, shape: Iterable[Dim], **attrs: Any
) -> Tensor:
    """Return the node with this structure. Attributes are hashable; `Dim`s may sit in tuples."""
    inputs, shape = tuple(inputs), tuple(shape)
    key = (op, tuple(map(id, inputs)), dtype, shape, *sorted(attrs.items()))
    result = _interned.get(key)
    if result is None:
        if op.role is Role.LEAF:
            foldable = op.evaluate is not None  # Only a constant has a value of its own.
            source_size = _elements(shape) if foldable else 0
        else:
            source_size = max((x.source_size for x in inputs), default=0)
            foldable = _is_foldable(op, inputs, shape, attrs, source_size)
        result = Tensor(op, inputs, MappingProxyType(attrs), dtype, shape, foldable, source_size)
        # Another thread may have made the same node meanwhile.
        result = _interned.setdefault(key, result)
    return result


def _is_foldable(
    op: Primitive, inputs: Sequence[Tensor], shape: Shape, attrs: dict[str, Any], source_size: int
) -> bool:
    if not (op.evaluate or op.expand) or not all(x.foldable for x in inputs):
        return False
    if not is_static(shape) or _mentions_sizes(tuple(attrs.values())):
        return False
    if op.folds_at_any_size:
        return True
    if not all(
        within_fold_limit(each, source_size) for each in (shape, *(x.shape for x in inputs))
    ):
        return False
    largest = max(map(_stored_elements, inputs), default=0)
    return _elements(shape) <= max(_FOLD_ELEMENTS, _FOLD_GROWTH * largest)


def _elements(shape: Shape) -> int:
    return math.prod(map(hint, shape))


def _stored_elements(x: Tensor) -> int:
    while x.op.is_plain_view:
        x = x.inputs[0]
    return _elements(x.shape)


def within_fold_limit(shape: Shape, source_size: int) -> bool:
    """Whether folding may touch a tensor of `shape`, given the constants that it comes from."""
    return _elements(shape) <= max(_FOLD_WORK_ELEMENTS, _FOLD_WORK_GROWTH * source_size)


def _mentions_sizes(value: Any) -> bool:
    if isinstance(value, Expression):
        return not all(isinstance(symbol, AxisSymbol) for symbol in value.symbols)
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
