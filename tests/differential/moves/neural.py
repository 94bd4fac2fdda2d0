"""Products, convolutions, pools, normalisation and recurrent layers."""

import numpy as np

from tests.differential.graph import F16, F32, F64, FLOATS, I8, I32, I64, U8, is_fixed
from tests.differential.moves.table import move

_MOSTLY_F32 = [F32] * 8 + [F64, F16]


def weights(g, dtype, shape):
    """Mostly tame constants, which the rules that pack weights ask for."""
    if g.chance(0.25):
        return g.operand(dtype, shape, constant=0.5)
    return g.leaf(dtype, shape, constant=0.9, tame=g.chance(0.8))


def product_sizes(g):
    if g.is_large:
        depth = g.size((64, 95, 96, 100, 128, 200, 384, 1100), may_vary=g.chance(0.15))
        columns = g.size((1, 48, 127, 128, 130, 200, 256), may_vary=g.chance(0.15))
        return g.size((1, 4, 5, 6, 13, 31, 64, 220)), depth, columns
    return g.size(), g.size(may_vary=g.chance(0.3)), g.size(may_vary=g.chance(0.3))


@move(8, large=25)
def matmul(g):
    rows, depth, columns = product_sizes(g)
    if g.visible and not g.is_large:
        a = g.pick([*FLOATS, I32, I64], least_rank=1)
        depth = a.shape[-1]
    else:
        batch = [g.size((1, 2, 3)) for _ in range(g.one_of(0, 0, 1, 1, 2 - g.is_large))]
        a = g.operand(g.choice([*_MOSTLY_F32, I32]), [*batch, rows, depth])
    g.require(a.size * max(columns) < 60_000_000)
    batch = g.broadcastable(a.shape[:-2]) if g.chance(0.4) else []
    b = weights(g, a.dtype, [depth] if g.chance(0.08) else [*batch, depth, columns])
    if g.chance(0.1) and min(a.rank, b.rank) > 1:
        a, b = (
            g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]) for x in (b, a)
        )
    return g.add("MatMul", a, b)


@move(2, large=5)
def gemm(g):
    (rows, depth, columns), dtype = product_sizes(g), g.choice(_MOSTLY_F32)
    first, second = g.randrange(2), g.randrange(2)
    a = g.operand(dtype, [rows, depth][:: 1 - 2 * first])
    b = weights(g, dtype, [depth, columns][:: 1 - 2 * second])
    c = weights(g, dtype, g.broadcastable([rows, columns])) if g.chance(0.7) else None
    factors = {"alpha": g.one_of(1.0, 1.0, 0.5, -2.0), "beta": g.one_of(1.0, 1.0, 0.25)}
    return g.add("Gemm", a, b, c, transA=first, transB=second, **factors)


@move(1.5, large=0)
def einsum(g):
    sizes, dtype = {letter: g.size((1, 2, 3, 5, 17)) for letter in "abcd"}, g.one_of(F32, F32, I32)
    terms = ["".join(g.choices("abcd", k=g.randint(1, 3))) for _ in range(g.one_of(1, 2, 2, 3))]
    letters = sorted(set("".join(terms)))
    result = "".join(g.sample(letters, g.randint(0, len(letters))))
    inputs = [g.operand(dtype, [sizes[letter] for letter in term]) for term in terms]
    # With an infinity, the result depends on which sums come before which products.
    g.require(all(np.isfinite(array).all() for x in inputs for array in x.arrays))
    return g.add("Einsum", *inputs, equation=f"{','.join(terms)}->{result}")


def window(g, rank, *, plain=False):
    if plain:
        return {
            "kernel_shape": [3] * rank,
            "strides": [1] * rank,
            "pads": g.one_of([1] * 2 * rank, [g.randrange(3) for _ in range(2 * rank)]),
        }
    kernel = [g.one_of(1, 1, 2, 3, 3, 5) for _ in range(rank)]
    return {
        "kernel_shape": kernel,
        "strides": [g.one_of(1, 1, 1, 2, 2, 3) for _ in kernel],
        "pads": [g.randrange(size) for size in kernel * 2],
        "dilations": [g.one_of(1, 1, 2) for _ in kernel] if g.chance(0.3) else None,
    }


def image_sides(g, rank):
    sides = (6, 8, 13, 14, 19, 28) if g.is_large else (1, 3, 4, 5, 7, 9, 18)
    sides = {1: (*sides, 40, 67), 2: sides, 3: (3, 4, 5)}[rank]
    return [g.size(sides) for _ in range(rank)]


def image(g, dtype, channels, rank):
    batch = g.size((1, 1, 2, 3 - 3 * g.has_empties))
    return g.operand(dtype, [batch, channels, *image_sides(g, rank)])


def convolution_shapes(g):
    """The channels, the weights' shape and the attributes."""
    rank, kind = g.one_of(1, 2, 2, 2, 2, 3), g.randrange(5)
    counts = (16, 24, 33, 48, 64, 70) if g.is_large else (1, 2, 3, 4, 5, 8, 17)
    groups, each, features = 1, g.choice(counts), g.choice(counts)
    if kind == 0:
        groups, each, features = g.choice((*counts, 16, 20)), 1, g.one_of(1, 1, 1, 2, 3)
    elif kind == 1:
        groups, each, features = g.one_of(2, 3), g.one_of(1, 2, 4, 9, 16), g.one_of(1, 3, 8, 17)
    plain = g.chance(0.6 if g.is_large else 0.2)
    rank = 2 if plain else rank
    attributes = window(g, rank, plain=plain)
    shape = [groups * features, each, *attributes["kernel_shape"]]
    return groups * each, shape, {**attributes, "group": groups}


def require_fit(g, x, attributes):
    kernel, pads = attributes["kernel_shape"], attributes["pads"]
    for axis, size in enumerate(x.shape[2:]):
        span = (kernel[axis] - 1) * (attributes.get("dilations") or [1] * 3)[axis] + 1
        g.require(min(size) and min(size) + pads[axis] + pads[axis + len(kernel)] >= span)


@move(6, large=25)
def convolution(g):
    channels, shape, attributes = convolution_shapes(g)
    found = [x for x in g.visible if x.rank == len(shape) and x.dtype in _MOSTLY_F32]
    if found and is_fixed(found[-1].shape[1]) and 0 < found[-1].shape[1][0] < 80:
        x, channels = found[-1], found[-1].shape[1][0]
        attributes["group"] = g.one_of(1, channels)
        shape[:2] = (channels, 1) if attributes["group"] > 1 else (min(shape[0], 33), channels)
        g.require(x.size < 50_000)
    else:
        x = image(g, g.choice(_MOSTLY_F32), channels, len(shape) - 2)
    require_fit(g, x, attributes)
    bias = weights(g, x.dtype, shape[:1]) if g.chance(0.6) else None
    w = weights(g, x.dtype, shape)
    # Nothing says whether padding is multiplied by an infinite weight, or skipped.
    g.require(all(np.isfinite(array).all() for array in w.arrays))
    return g.add("Conv", x, w, bias, **attributes)


@move(1, large=0)
def transposed_convolution(g):
    rank, groups = g.one_of(1, 2), g.one_of(1, 1, 2)
    channels, features, attributes = groups * g.one_of(1, 2, 3), g.one_of(1, 2, 5), window(g, rank)
    x = g.operand(F32, [g.size((1, 2)), channels, *(g.size((3, 4, 6)) for _ in range(rank))])
    w = g.leaf(F32, [channels, features, *attributes["kernel_shape"]], constant=0.8, tame=True)
    bias = weights(g, F32, [groups * features]) if g.chance(0.4) else None
    return g.add("ConvTranspose", x, w, bias, group=groups, **attributes)


@move(4, large=4)
def pool(g):
    x = g.pick(_MOSTLY_F32, least_rank=3) if g.visible else image(g, F32, g.one_of(1, 3, 16, 20), 2)
    g.require(x.rank <= 5 and all(min(size) for size in x.shape[1:]))
    name = g.one_of("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "Global")
    if name == "Global":
        return g.add(g.one_of("GlobalAveragePool", "GlobalMaxPool"), x)
    attributes = {**window(g, x.rank - 2), "ceil_mode": g.one_of(None, None, 1)}
    if name == "AveragePool":
        attributes["count_include_pad"] = g.randrange(2)
    return g.add(name, x, **attributes)


@move(3, large=3)
def normalization(g):
    x = g.pick(FLOATS, least_rank=2)
    g.require(all(min(size) for size in x.shape[1:]))
    name = g.one_of("Layer", "Layer", "RMS", "Instance", "Batch")
    if name in ("Layer", "RMS"):
        g.require(x.dtype != F64)  # Their statistics are in float32.
        axis = g.one_of(-1, -1, g.randint(1, x.rank - 1))
        scale, bias = (weights(g, x.dtype, x.shape[axis:]) for _ in "sb")
        return g.add(f"{name}Normalization", x, scale, bias if name == "Layer" else None, axis=axis)
    g.require(x.rank > 2)
    inputs = [g.leaf(x.dtype, [x.shape[1]], constant=0.9, tame=True) for _ in range(4)]
    inputs[3] = g.add("Abs", inputs[3])
    return g.add(f"{name}Normalization", x, *inputs[: 4 if name == "Batch" else 2])


@move(1, large=0)
def resize(g):
    x = g.operand(F32, [1, g.one_of(1, 2), g.size((1, 2, 3, 4)), g.size((2, 3, 5))])
    mode = g.one_of("nearest", "nearest", "linear")
    # The reference multiplies unused neighbours by zero.
    g.require(all(np.isfinite(array).all() for array in x.arrays))
    scales = g.constant([1, 1, g.one_of(1, 2), g.one_of(2, 0.5, 4)], F32)
    places = g.one_of("half_pixel", "asymmetric")
    return g.add("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=places)


@move(0.6, large=0)
def recurrent(g):
    name, gates = g.one_of(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    width, hidden = g.one_of(1, 3, 17), g.one_of(1, 4, 18)
    x = g.leaf(F32, [g.size((1, 2, 5)), g.size((1, 2, 3)), width], constant=0, tame=True)
    shapes = ([1, gates * hidden, width], [1, gates * hidden, hidden], [1, 2 * gates * hidden])
    inputs = [g.leaf(F32, shape, constant=0.9, tame=True) for shape in shapes]
    return g.add(name, x, *inputs, hidden_size=hidden, outputs=2)


def _codes(g, shape, constant=0.0):
    return g.operand(g.one_of(I8, U8), shape, constant=constant)


@move(2, large=8)
def integer_product(g):
    rows, depth, columns = product_sizes(g)
    g.require(max(rows) * max(depth) * max(columns) < 3_000_000)
    a, b = (
        _codes(g, [g.size((1, 2))] * g.chance(0.3) + [rows, depth]),
        _codes(g, [depth, columns], 0.8),
    )
    a_zero = g.leaf(a.dtype, [], constant=0.5) if g.chance(0.7) else None
    b_zero = g.leaf(b.dtype, g.one_of([], [columns]), constant=0.8) if g.chance(0.6) else None
    return g.add("MatMulInteger", a, b, a_zero, b_zero)


@move(1.5, large=5)
def integer_convolution(g):
    channels, shape, attributes = convolution_shapes(g)
    x, w = image(g, g.one_of(I8, U8), channels, len(shape) - 2), _codes(g, shape, 0.9)
    require_fit(g, x, attributes)
    zeros = [g.leaf(each.dtype, [], constant=0.7) if g.chance(0.7) else None for each in (x, w)]
    return g.add("ConvInteger", x, w, *zeros, **attributes)


@move(0, large=14)
def tall_batch(g):
    """Enough rows for a call to run in parts, unless a later move lets them interact."""
    g.require(g.is_dynamic)
    width, rows = g.one_of(16, 33), tuple(g.one_of(3, 2500, 3001) for _ in range(g.calls))
    x = g.leaf(F32, [rows, width], constant=0)
    x = g.add("Relu", g.add("MatMul", x, g.leaf(F32, [width, 64], constant=1, tame=True)))
    return g.add("MatMul", x, g.leaf(F32, [64, g.one_of(3, 16)], constant=1, tame=True))
