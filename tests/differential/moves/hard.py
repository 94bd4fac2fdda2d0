"""Products and convolutions of hard numbers. In a large graph they reach the tuned kernels."""

import numpy as np

from tests.differential import data
from tests.differential.graph import F16, F32, F64
from tests.differential.moves import neural
from tests.differential.moves.table import move


def _factors(g, data_shape, data_axis, weight_shape, weight_axis):
    """The axes are those of the features, along which the terms lie."""
    dtype, (data_kind, weight_kind) = g.choice([F32] * 14 + [F16, F64]), data.pair(g)

    def make_data(call, shape):
        # Code that was compiled for some numbers must serve all others.
        kind = data_kind if call == g.calls - 1 else g.choice((data.ordinary, *data.DATA))
        array = data.draw(g, kind, dtype, shape, data_axis)
        if g.has_specials and array.size and g.chance(0.2):
            array.flat[g.randrange(array.size)] = g.one_of(np.nan, np.inf, -np.inf)
        return array

    def make_weights(_, shape):
        return data.draw(g, weight_kind, dtype, shape, weight_axis)

    x = g.made(g.sizes(data_shape), make_data, constant=0)
    return x, g.made(g.sizes(weight_shape), make_weights, constant=0.92)


def _bias(g, dtype, count):
    kind = g.one_of(data.ordinary, data.whole, data.sparse)
    return g.constant(data.draw(g, kind, dtype, (count,), 0)) if g.chance(0.35) else None


def _followed(g, y):
    """What users compute from such a result, and which shows a small error as a large one."""
    way = g.randrange(14)
    if way == 0:
        return g.add("Log", y)
    if way == 1:
        return g.add(g.one_of("Greater", "Equal"), y, g.constant(0, y.dtype))
    return g.add("Relu", y) if way == 2 else y


@move(3, large=150)
def product(g):
    if g.is_large:
        rows = g.size((1, 4, 12, 13, 32, 64, 64, 130))
        depth, columns = g.one_of(96, 200, 256, 768, 1100), g.one_of(3, 64, 128, 130, 256, 256, 300)
    else:
        rows, depth, columns = g.size(), g.one_of(2, 3, 8, 17, 64), g.one_of(1, 3, 16, 33)
    way = g.randrange(6)
    if way == 0:
        first, second = g.randrange(2), g.randrange(2)
        shapes = [rows, depth][:: 1 - 2 * first], [depth, columns][:: 1 - 2 * second]
        a, b = _factors(g, shapes[0], 1 - first, shapes[1], second)
        options = {"transA": first, "transB": second, "alpha": g.one_of(1.0, 1.0, 3.0, 0.5)}
        return _followed(g, g.add("Gemm", a, b, _bias(g, a.dtype, columns), **options))
    if way == 1:
        a, b = _factors(g, [g.size((1, 2)), rows, depth], 2, [columns, depth], 1)
        equation = g.one_of("bik,jk->bij", "bik,jk->bji", "bik,jk->ij")
        return _followed(g, g.add("Einsum", a, b, equation=equation))
    batch = [g.size((1, 2, 3))] * g.chance(0.3)
    y = g.add("MatMul", *_factors(g, [*batch, rows, depth], -1, [depth, columns], 0))
    bias = _bias(g, y.dtype, columns)
    return _followed(g, g.add("Add", y, bias) if bias else y)


def _for_winograd(g):
    """The sides, the weights' shape and the attributes: plain, dilated or in three dimensions."""
    kernel, gaps, way = [3, 3], [1, 1], g.randrange(5)
    sides = [g.size((12, 13, 16, 19, 24)) for _ in kernel]
    if way == 0:
        gaps, sides = [g.one_of(1, 2, 2, 3), g.one_of(2, 3)], [g.size((16, 23, 24)) for _ in kernel]
    elif way == 1:
        kernel, gaps = [g.one_of(1, 2, 3), 3, 3], [g.one_of(1, 1, 2), 1, 1]
        sides = [g.size((5, 6)), g.size((8, 11)), g.size((8, 12))]
    elif way == 2:  # Transformed in blocks of tiles.
        sides = [g.size((28, 30, 33)) for _ in kernel]
    pads = g.one_of([1] * 2 * len(kernel), [g.randrange(3) for _ in kernel * 2])
    shape = [g.one_of(48, 64, 70, 96), g.one_of(48, 64, 64, 70), *kernel]
    return sides, shape, {"kernel_shape": kernel, "dilations": gaps, "pads": pads}


@move(2, large=150)
def convolution(g):
    if g.is_large and g.chance(0.8):
        sides, shape, attributes = _for_winograd(g)
        channels = shape[1]
    else:
        channels, shape, attributes = neural.convolution_shapes(g)
        sides = neural.image_sides(g, len(shape) - 2)
    x, w = _factors(g, [g.size((1, 1, 2)), channels, *sides], 1, shape, 1)
    neural.require_fit(g, x, attributes)
    y = g.add("Conv", x, w, _bias(g, x.dtype, shape[0]), **attributes)
    if g.chance(0.1):
        statistics = [g.leaf(x.dtype, shape[:1], constant=1, tame=True) for _ in range(4)]
        y = g.add("BatchNormalization", y, *statistics[:3], g.add("Abs", statistics[3]))
    return _followed(g, y)


@move(0.7, large=25)
def transposed_convolution(g):
    """Three taps for each place within a stride make a 3x3 convolution of it."""
    taps, stride = g.one_of((3, 1), (3, 1), (6, 2), (4, 2), (2, 2), (3, 2))
    counts, sides = ((16, 48, 64), (8, 13, 16)) if g.is_large else ((1, 3, 8), (3, 4, 7))
    channels, features = g.choice(counts), g.choice(counts)
    shape = [g.size((1, 1, 2)), channels, g.size(sides), g.size(sides)]
    x, w = _factors(g, shape, 1, [channels, features, taps, taps], 0)
    attributes = {"strides": [stride] * 2, "pads": [g.randrange(2)] * 4}
    attributes["output_padding"] = [g.randrange(stride)] * 2
    return _followed(g, g.add("ConvTranspose", x, w, _bias(g, x.dtype, features), **attributes))
