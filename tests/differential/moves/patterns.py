"""What the rewrite rules look for, spelled out as exporters do. About half are near misses."""

import math
from functools import wraps

import ml_dtypes
import numpy as np

from tests.differential.graph import BF16, BOOL, F16, F32, FLOATS, I8, I64, INTEGERS, U8, is_fixed
from tests.differential.moves import neural
from tests.differential.moves.table import move
from tests.differential.oracle import mark_layer


class Spelling:
    """Writes a pattern, with at most one flaw among its `chances` places."""

    def __init__(self, g, dtype, chances):
        self.g, self.dtype = g, dtype
        self._until_flaw = g.randrange(2 * chances)

    def either(self, right, *wrong):
        self._until_flaw -= 1
        return self.g.choice(wrong) if self._until_flaw == -1 else right

    def number(self, value):
        return self.g.constant(self.either(value, value * 1.01, -value, value + 1), self.dtype)

    def commuted(self, name, a, b):
        return self.g.add(self.either(name, "Sub", "Max"), *self.g.sample([a, b], 2))

    def twin(self, x):
        """`x` again, or else something of its shape."""
        return x if self.either(True, False) else self.g.add("Neg", x)


def _layer(spell):
    """Mark the steps of a layer in 16 bits, so that the oracle can also read them as one."""

    @wraps(spell)
    def marked(g):
        first = len(g.nodes)
        y = spell(g)
        if y.dtype in (F16, BF16):
            mark_layer(g.nodes[first:], y.dtype)
        return y

    return marked


@move(2, large=0)
@_layer
def gelu(g):
    x = g.pick(FLOATS)
    # Whether twice the input overflows depends on the order of the three factors.
    largest = float(ml_dtypes.finfo(F32 if x.dtype == F16 else x.dtype).max)
    g.require(not any((np.isfinite(a) & (a.astype(float) > largest / 2)).any() for a in x.arrays))
    s = Spelling(g, x.dtype, 9)
    if g.chance(0.5):
        if g.chance(0.5):
            inner = g.add("Div", s.twin(x), s.number(math.sqrt(2)))
        else:
            inner = s.commuted("Mul", s.twin(x), s.number(math.sqrt(0.5)))
        curve = g.add(s.either("Erf", "Tanh"), inner)
    else:
        cube = g.add("Pow", x, g.constant(s.either(3, 2), x.dtype))
        inner = s.commuted("Add", s.twin(x), s.commuted("Mul", cube, s.number(0.044715)))
        curve = g.add("Tanh", g.add("Mul", inner, s.number(math.sqrt(2 / math.pi))))
    a, b, c = g.sample([x, s.commuted("Add", curve, s.number(1)), s.number(0.5)], 3)
    return s.commuted("Mul", g.add("Mul", a, b), c)


def _statistic(g, s, name, x, axes):
    # Without keepdims, a square matrix still broadcasts, along the wrong axis.
    return g.reduce(name, x, s.either(axes, g.axes(x.rank)), s.either(1, 0))


def _rows(g):
    if g.chance(0.3):
        return g.operand(g.choice(FLOATS), [g.size((2, 3, 8, 17))] * g.one_of(2, 2, 3))
    x = g.pick(FLOATS, least_rank=1)
    g.require(all(array.size for array in x.arrays))
    return x


@move(2.5, large=2)
@_layer
def normalization(g):
    x = _rows(g)
    s, axes = Spelling(g, x.dtype, 8), g.one_of([-1], [-1], g.axes(x.rank))
    if g.chance(0.6):
        x = g.add("Sub", x, _statistic(g, s, "ReduceMean", s.twin(x), axes))
    square = (
        g.add("Pow", x, g.constant(2, x.dtype)) if g.chance(0.5) else g.add("Mul", x, s.twin(x))
    )
    variance = _statistic(g, s, s.either("ReduceMean", "ReduceSum", "ReduceMax"), square, axes)
    epsilon = g.constant(g.one_of(1e-5, 1e-3, 0.5, 0, -0.01), x.dtype)
    if s.either(False, True):
        epsilon = g.add("Abs", g.leaf(x.dtype, variance.shape, constant=0.5, tame=True))
    root = g.add("Sqrt", s.commuted("Add", variance, epsilon))
    if g.chance(0.5):
        return g.add("Div", s.twin(x), root)
    inverse = g.add("Reciprocal", root) if g.chance(0.5) else g.add("Div", s.number(1), root)
    return s.commuted("Mul", x, inverse)


@move(2.5, large=2)
@_layer
def softmax(g):
    x = _rows(g)
    s, axes = Spelling(g, x.dtype, 7), g.one_of([-1], g.axes(x.rank))
    if g.chance(0.8):
        x = g.add("Sub", x, _statistic(g, s, s.either("ReduceMax", "ReduceMin"), s.twin(x), axes))
    weights = g.add("Exp", x)
    total = _statistic(g, s, s.either("ReduceSum", "ReduceMax", "ReduceMean"), weights, axes)
    way = g.randrange(4)
    if way < 2:
        return g.add("Div", s.twin(weights), total)
    return g.add("Log", total) if way == 2 else g.add("Sub", s.twin(x), g.add("Log", total))


def _heads(g):
    lengths = (1, 17, 33, 64, 70, 130) if g.is_large else (1, 2, 3, 5, 9, 17)
    depths = (8, 16, 24, 64) if g.is_large else (1, 3, 4, 8, 17)
    queries = g.size(lengths)
    keys = g.one_of(queries, g.size(lengths))
    return queries, keys, *(g.size(depths, may_vary=g.chance(0.1)) for _ in "kv")


def _mask(g, queries, keys):
    def make(_, shape):
        kind = g.randrange(3)
        if kind == 0:
            return np.tri(*shape, dtype=bool)
        return np.broadcast_to(g.data.random(shape[kind - 1 :]) < 0.7, shape).copy()

    return g.made([g.one_of(queries, queries, g.fixed(1)), keys], make)


@move(3, large=14)
@_layer
def attention(g):
    dtype, (queries, keys, depth, value_depth) = g.one_of(F32, F32, F32, F32, F16, BF16), _heads(g)
    s, batch = Spelling(g, dtype, 3), [g.size((1, 2, 3)) for _ in range(g.randrange(3))]
    shared = g.broadcastable(batch) if g.chance(0.3) else batch
    q, k = g.operand(dtype, [*batch, queries, depth]), g.operand(dtype, [*shared, depth, keys])
    scores = g.add("MatMul", q, k)
    for _ in range(g.randrange(4)):
        way, low = g.randrange(5), g.constant(g.one_of(-np.inf, -np.inf, -1e4), dtype)
        if way == 0:
            scores = g.add(g.one_of("Mul", "Div"), scores, g.constant(g.one_of(0.25, 3, -1), dtype))
        elif way == 1:
            scores = g.add("Where", _mask(g, queries, keys), scores, low)
        elif way == 2:
            bias = g.add("Where", _mask(g, queries, keys), g.constant(0, dtype), low)
            scores = s.commuted("Add", scores, bias)
        elif way == 3:
            scores = g.add(
                "Add", scores, g.operand(dtype, g.broadcastable(scores.shape), constant=0.3)
            )
        else:
            scores = g.one_of(
                lambda: g.add("Tanh", scores),
                lambda: g.add("Add", scores, scores),
                lambda: g.add("Add", scores, g.add("Tanh", scores)),
            )()
    scores = scores if s.either(True, False) else g.add("CumSum", scores, g.constant(-1, I64))
    weights = g.add("Softmax", scores, axis=s.either(-1, -2, 0))
    if g.chance(0.25):
        weights = g.add(
            "Where", g.add("IsNaN", weights), g.constant(s.either(0, 1), dtype), weights
        )
    return g.add("MatMul", weights, g.operand(dtype, [*shared, keys, value_depth]))


@move(1.5, large=5)
def attention_operator(g):
    g.require(g.opset >= 23)
    queries, keys, depth, value_depth = _heads(g)
    batch, heads = g.size((1, 2)), g.one_of(1, 2)
    shapes = (
        [heads * g.one_of(1, 2), queries, depth],
        [heads, keys, depth],
        [heads, keys, value_depth],
    )
    inputs = [g.leaf(F32, [batch, *shape], constant=0, tame=True) for shape in shapes]
    mask = g.one_of(None, BOOL, F32)
    mask = mask and g.leaf(mask, [queries, keys], tame=True)
    options = {"is_causal": g.randrange(2), "softcap": g.one_of(None, None, 2.0)}
    return g.add("Attention", *inputs, mask, **options)


def _dequantized(g, codes, axis, block=None):
    shape = [] if axis is None else [codes.shape[axis]]
    if block:
        shape = list(codes.shape)
        shape[axis] = tuple(-(-n // block) for n in shape[axis])
    odd = g.one_of(1, 1, 1, 1, 1, -1, 0, np.inf) if g.has_specials else 1
    scale = g.made(
        shape, lambda _, s: np.array(g.data.uniform(0.01, 0.1, s) * odd, F32), constant=0.9
    )
    zero = g.leaf(codes.dtype, shape, constant=0.9) if g.chance(0.7) else None
    return g.add("DequantizeLinear", codes, scale, zero, axis=axis, block_size=block)


@move(2.5, large=10)
def quantized_product(g):
    rows, depth, columns = neural.product_sizes(g)
    if g.chance(0.5):
        a, depth = None, g.fixed(g.one_of(16, 32, 48, 64, 128, 256, 40))
    else:
        a = _dequantized(g, g.operand(g.one_of(I8, U8), [rows, depth]), g.one_of(None, None, 0, 1))
    reach, dtype = g.one_of(4, 16, 17, 128), g.one_of(I8, U8)
    b = g.made([depth, columns], lambda _, s: g.data.integers(0, reach, s, dtype), constant=0.9)
    block = g.one_of(16, 32, 8) if g.chance(0.3) else None
    b = _dequantized(g, b, 0 if block else g.one_of(None, 1, 1, 0), block)
    return g.add("MatMul", a or g.operand(F32, [rows, depth]), b)


@move(1.5, large=6)
def quantized_convolution(g):
    channels, shape, attributes = neural.convolution_shapes(g)
    x = neural.image(g, g.one_of(I8, U8), channels, len(shape) - 2)
    neural.require_fit(g, x, attributes)
    w = _dequantized(g, g.leaf(g.one_of(I8, U8), shape, constant=0.9), g.one_of(None, 0, 0, 1))
    g.require(all(np.isfinite(array).all() for array in w.arrays))
    return g.add("Conv", _dequantized(g, x, g.one_of(None, None, None, 1)), w, **attributes)


@move(3, large=0)
def bounded_integers(g):
    """Results whose bounds the compiler can work out, and what it may then simplify."""
    x = g.pick(INTEGERS)
    edges = (
        1,
        2,
        7,
        127,
        128,
        255,
        256,
        65535,
        2**31 - 1,
        2**31,
        2**32 - 1,
        2**32,
        -1,
        -3,
        -(2**31),
    )

    def edge():
        return g.constant(np.array(g.choice(edges)).astype(x.dtype))

    for _ in range(g.randint(1, 4)):
        name = g.one_of(
            "Mod",
            "BitwiseAnd",
            "Min",
            "Max",
            "Add",
            "Sub",
            "Mul",
            "Cast",
            "Cast",
            "Abs",
            "Neg",
            "Div",
        )
        if name == "Cast":
            x = g.cast(x, g.one_of(I64, g.choice(INTEGERS)))
        elif name in ("Abs", "Neg"):
            x = g.add(name, x)
        else:
            x = g.add(name, x, edge(), fmod=g.randrange(2) if name == "Mod" else None)
    name = g.one_of("Less", "LessOrEqual", "Greater", "Div", "Mod")
    return g.add(name, *g.one_of((x, edge()), (x, edge()), (edge(), x)))


@move(2, large=0)
def uniform_constant(g):
    x = g.pick(FLOATS + INTEGERS)
    shape = [size[0] if is_fixed(size) else 1 for size in g.broadcastable(x.shape)]
    array = np.full(shape, g.one_of(1, 1, 0, -0.0, 2)).astype(x.dtype)
    if array.size and g.chance(0.4):
        array.flat[-1] = g.one_of(0, 3)
    if g.chance(0.3):
        return g.add("Where", g.constant(array != 0), x, g.operand(x.dtype, x.shape))
    return g.add(g.one_of("Mul", "Div", "Add", "Sub"), *g.sample([x, g.constant(array)], 2))


@move(2, large=2)
def picked_row(g):
    """A layer of which only one position is read."""
    batch, length, width = g.size((1, 2, 3)), g.size((1, 2, 3, 9)), g.one_of(2, 3, 17)
    x = first = g.operand(F32, [batch, length, width])
    for number in range(g.randint(1, 4)):
        way = g.randrange(5) if number else 0
        if way == 0:
            x = g.add("MatMul", x, neural.weights(g, F32, [batch] * g.chance(0.2) + [width, width]))
        elif way == 1:
            x = g.add("Softmax", x, axis=g.one_of(-1, -1, 1, 0))
        elif way == 2:
            x = g.add("LayerNormalization", x, g.leaf(F32, [width], constant=1, tame=True))
        else:
            x = g.add("Add", x, first if way == 3 else g.operand(F32, g.broadcastable(x.shape)))
    return g.add(
        "Gather",
        x,
        g.constant(g.one_of(0, -1, [0], [-1], [0, -1]), I64),
        axis=g.one_of(1, 1, 1, 0, 2),
    )


@move(0.7, large=2)
def padded_convolution(g):
    channels, shape, attributes = neural.convolution_shapes(g)
    s, rank = Spelling(g, F32, 3), len(shape) - 2
    extra = s.either(0, 1)
    g.require(channels > extra)
    x = neural.image(g, F32, channels - extra, rank)
    amounts = [n for first in (extra, 0) for n in (0, first, *g.choices((0, 1, 1, 3), k=rank))]
    filler = g.constant(s.either(0, 1, -0.0), F32)
    x = g.add("Pad", x, g.integers(amounts), filler, mode=s.either("constant", "edge"))
    neural.require_fit(g, x, attributes)
    return g.add("Conv", x, g.leaf(F32, shape, constant=0.9, tame=True), **attributes)


@move(0, large=2)
def normalization_across_memory(g):
    channels = g.one_of(63, 64, 70)
    x = g.leaf(F32, [g.size((1, 2)), g.size((1000, 1025, 1100)), channels], constant=0)
    scale, bias = (g.leaf(F32, [channels], constant=1, tame=True) for _ in "sb")
    return g.add("InstanceNormalization", g.add("Transpose", x, perm=[0, 2, 1]), scale, bias)
