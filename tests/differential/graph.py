"""Builds a random graph node by node. Each node is evaluated at once, for every call."""

import random
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.differential import data, oracle
from tests.differential.oracle import Undefined, is_float

F16, F32, F64, BF16 = map(np.dtype, (np.float16, np.float32, np.float64, ml_dtypes.bfloat16))
I8, U8, I32, I64, BOOL = map(np.dtype, (np.int8, np.uint8, np.int32, np.int64, np.bool_))
FLOATS = [F32] * 9 + [F64, F64, F16, F16, BF16]
INTEGERS = [I64, I64, I32, I32, I8, U8, *map(np.dtype, ("int16", "uint16", "uint32", "uint64"))]
NUMBERS = FLOATS + INTEGERS
TYPES = [*NUMBERS, BOOL, BOOL]

_OPSETS = (13, 17, 18, 21, 21, 21, 21, 23, 23, 25)
_SMALL = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8)
# Around the widths of vectors.
_MEDIUM = (6, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 70, 129)


@dataclass(eq=False)
class Value:
    """A size is a tuple with one entry for each call, and so is `arrays`."""

    name: str
    arrays: tuple

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def size(self):
        return max(array.size for array in self.arrays)


def is_fixed(*sizes):
    return all(len(set(size)) == 1 for size in sizes)


class Graph(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.data = np.random.default_rng(seed)
        self.opset = self.choice(_OPSETS)
        self.is_dynamic = self.chance(0.4)
        self.has_specials, self.has_empties = self.chance(0.35), self.chance(0.12)
        self.is_large = self.chance(0.25)
        self.is_hard = self.chance(0.3)
        self.calls = self.choice((2, 3)) if self.is_dynamic or self.is_large else 1
        self.nodes, self.inputs, self.constants = [], [], []
        self.visible = []  # Values that later nodes may take up.
        self.scopes = [{} for _ in range(self.calls)]
        self.depth = 0
        self._sizes = []

    def chance(self, probability):
        return self.random() < probability

    def one_of(self, *choices):
        return self.choice(choices)

    def require(self, condition):
        if not condition:
            raise Undefined

    # Sizes

    def fixed(self, size):
        return (size,) * self.calls

    def sizes(self, shape):
        return [self.fixed(size) if isinstance(size, int) else size for size in shape]

    def size(self, choices=None, *, may_vary=True):
        if choices is None and self._sizes and may_vary and self.chance(0.3):
            return self.choice(self._sizes)
        if choices is None:
            choices = _MEDIUM if self.chance(0.2) else _SMALL + (0, 0) * self.has_empties
        if not (self.is_dynamic and may_vary and self.chance(0.5)):
            return self.fixed(self.choice(choices))
        self._sizes.append(tuple(self.choice(choices) for _ in range(self.calls)))
        return self._sizes[-1]

    def shape(self, rank=None):
        rank = self.one_of(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) if rank is None else rank
        shape = [self.size() for _ in range(rank)]
        if self.is_large and rank:
            for axis in self.sample(range(rank), min(rank, 2)):
                shape[axis] = self.size((33, 64, 100, 129, 256, 300, 517))
        while np.prod([max(1, *size) for size in shape]) > (200_000 if self.is_large else 3000):
            shape[self.randrange(rank)] = self.fixed(self.one_of(1, 2, 3))
        return shape

    def axis(self, rank):
        self.require(rank)
        return self.randrange(-rank, rank)

    def axes(self, rank):
        self.require(rank)
        chosen = self.sample(range(rank), self.randint(1, rank))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`, perhaps only in some of the calls."""
        if self.chance(0.4):
            return list(shape)
        kept = [self.fixed(1) if self.chance(0.35) else size for size in shape]
        if kept and self.is_dynamic and self.chance(0.1):
            axis = self.randrange(len(kept))
            kept[axis] = tuple(self.one_of(1, size) for size in kept[axis])
        return kept[self.randint(0, len(shape)) :] if self.chance(0.5) else kept

    # Leaves

    def array(self, dtype, shape, *, tame=False):
        specials = self.has_specials and not tame and self.chance(0.6)
        if dtype == BOOL:
            return np.asarray(self.data.random(shape) < self.one_of(0.5, 0.5, 0.1, 0.9))
        if is_float(dtype):
            array = np.asarray(self.data.standard_normal(shape))
            if self.is_hard and shape and self.chance(0.2 if tame else 0.6):
                kind = self.choice(data.WEIGHTS if tame else data.DATA)
                array = data.draw(self, kind, dtype, shape, self.one_of(-1, self.axis(len(shape))))
            elif not tame:
                array = (
                    np.round(array * 4) / 2
                    if self.chance(0.2)
                    else array * self.one_of(1, 1, 1, 0.1, 8)
                )
            info = ml_dtypes.finfo(dtype)
            odd = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]
            if self.chance(0.3):
                odd += [info.max, info.min, info.tiny, info.smallest_subnormal, 100, -100]
        else:
            info = np.iinfo(dtype)
            reach = info.max if dtype.itemsize == 1 or (specials and self.chance(0.3)) else 9
            array = self.data.integers(max(info.min, -reach), reach, shape, dtype, endpoint=True)
            odd = [info.min, info.max, info.max - 1, 0, 1, max(-1, info.min)]
        array = np.array(array).astype(dtype)
        if specials and array.size:
            for _ in range(self.one_of(1, 1, 2, 5)):
                array.flat[self.randrange(array.size)] = self.choice(odd)
        return array

    def _name(self, arrays):
        value = Value(f"v{len(self.scopes[0])}", tuple(arrays))
        for scope, array in zip(self.scopes, value.arrays, strict=True):
            scope[value.name] = array
        return value

    def value(self, name):
        return Value(name, tuple(scope[name] for scope in self.scopes))

    def constant(self, array, dtype=None):
        self.constants.append(self._name([np.asarray(array, dtype)] * self.calls))
        return self.constants[-1]

    def input(self, arrays):
        self.inputs.append(self._name(map(np.asarray, arrays)))
        return self.inputs[-1]

    def placeholder(self, arrays):
        """An input of a body."""
        return self._name(map(np.asarray, arrays))

    def made(self, shape, make, *, constant=0.3):
        """A constant or an input, whose arrays are `make(call, shape)`."""
        shapes = [tuple(size[call] for size in shape) for call in range(self.calls)]
        if is_fixed(*shape) and self.chance(constant):
            return self.constant(make(None, shapes[0]))
        return self.input([make(call, each) for call, each in enumerate(shapes)])

    def leaf(self, dtype, shape, *, constant=0.3, tame=False):
        shape = self.sizes(shape)
        return self.made(shape, lambda _, s: self.array(dtype, s, tame=tame), constant=constant)

    def integers(self, values, *, fed=0.1):
        """Axes, sizes or the like. They are mostly constants."""
        array = np.array(values, I64)
        return self.input([array] * self.calls) if self.chance(fed) else self.constant(array)

    def operand(self, dtype, shape, *, constant=0.0):
        """A tensor of this shape: an earlier one, a leaf, or a view or function of a leaf."""
        shape = self.sizes(shape)
        found = [x for x in self.visible if x.dtype == dtype and x.shape == shape]
        if found and self.chance(0.5):
            return self.choice(found)
        way = self.randrange(14) if shape else None
        axis = self.randrange(len(shape) or 1)
        if way in (0, 1):
            order = self.sample(range(len(shape)), len(shape))
            x = self.leaf(dtype, [shape[a] for a in order], constant=constant)
            return self.add("Transpose", x, perm=np.argsort(order).tolist())
        if way == 2:
            step = self.one_of(1, 2, 3)
            wider = [*shape[:axis], tuple(n * step + 1 for n in shape[axis]), *shape[axis + 1 :]]
            x = self.leaf(dtype, wider, constant=constant)
            return self.add(
                "Slice", x, *(self.constant([n], I64) for n in (1, 1 << 40, axis, step))
            )
        x = self.leaf(dtype, shape, constant=constant)
        return self.add(self.one_of("Neg", "Abs"), x) if way == 3 and is_float(dtype) else x

    def pick(self, types=TYPES, rank=None, *, least_rank=0):
        """Mostly the latest value that suits, so that chains form."""
        found = [
            x
            for x in self.visible
            if x.dtype in types and x.rank >= least_rank and rank in (None, x.rank)
        ]
        if found and self.chance(0.93):
            return found[-1] if self.chance(0.75) else self.choice(found)
        shape = self.shape(rank)
        shape = shape if len(shape) >= least_rank else self.shape(least_rank)
        self.visible.append(self.leaf(self.choice(types), shape, constant=0.04))
        return self.visible[-1]

    # Nodes

    def add(self, op_type, *inputs, outputs=1, **attributes):
        """Add a node, or raise `Undefined` if it is not valid or its result is not specified."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        self.require(
            "domain" in attributes
            or _is_allowed(op_type, self.opset, tuple(x and x.dtype for x in inputs), *attributes)
        )
        first = len(self.scopes[0])
        names = [f"v{first + number}" for number in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, **attributes)
        results = [oracle.Oracle(self.opset).evaluate(node, scope) for scope in self.scopes]
        by_output = list(zip(*results, strict=True))
        for arrays in by_output:
            self.require(len({array.ndim for array in arrays}) == 1 and arrays[0].ndim <= 6)
            self.require(max(a.size for a in arrays) <= (600_000 if self.is_large else 40_000))
        self.nodes.append(node)
        values = [self._name(arrays) for arrays in by_output]
        return values[0] if outputs == 1 else values

    def reduce(self, op_type, x, axes, keepdims=1, **attributes):
        if self.opset < 18 and op_type != "ReduceSum":
            return self.add(op_type, x, axes=axes, keepdims=keepdims, **attributes)
        given = None if axes is None else self.integers(axes, fed=0.03)
        return self.add(op_type, x, given, keepdims=keepdims, **attributes)

    def cast(self, x, dtype):
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def declare(self, value):
        """Sizes that vary are named after their values, so equal ones share a name."""
        shape = [
            size[0]
            if is_fixed(size) and not (self.is_dynamic and self.chance(0.1))
            else "n" + "_".join(map(str, size))
            for size in value.shape
        ]
        return helper.make_tensor_value_info(
            value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape
        )

    def model(self, outputs):
        opsets = {"": self.opset, "ai.onnx.ml": oracle.ML_OPSET}
        graph = helper.make_graph(
            self.nodes,
            "random",
            [self.declare(x) for x in self.inputs],
            [without_shape(x.name, x.dtype) for x in outputs],
            [numpy_helper.from_array(x.arrays[0], x.name) for x in self.constants],
        )
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
            ir_version=10,
        )


def without_shape(name, dtype):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)


@cache
def _is_allowed(op_type, opset, dtypes, *attributes):
    if not onnx.defs.has(op_type, opset):
        return False
    schema = onnx.defs.get_schema(op_type, opset)
    if len(dtypes) > schema.max_input or not set(attributes) <= schema.attributes.keys():
        return False
    bound = {}
    for number, dtype in enumerate(dtypes):
        formal = schema.inputs[min(number, len(schema.inputs) - 1)]
        if dtype is not None:
            name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
            if f"tensor({name})" not in formal.types:
                return False
            if formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
                return False
    return True
