"""Numbers as users really feed them, on which a shortcut in a sum goes wrong.

A kind takes the graph, a shape, and the axis of the features, and gives float64 values.
"""

import ml_dtypes
import numpy as np
import scipy.special


def _along(shape, axis):
    return [size if number == axis % len(shape) else 1 for number, size in enumerate(shape)]


def _part(g, shape, axis):
    """A shape with a value for each element, for each feature, or for each row or pixel."""
    rows = [1 if number == axis % len(shape) else size for number, size in enumerate(shape)]
    return g.one_of(shape, _along(shape, axis), rows, _along(shape, g.randrange(len(shape))))


def _places(g, shape, axis):
    """Scattered places, or a block of them such as a hole in an image."""
    if g.chance(0.5):
        return np.broadcast_to(g.data.random(_part(g, shape, axis)) < g.one_of(0.05, 0.5), shape)
    block = [slice(g.randint(0, size // 2), g.randint(size // 2 + 1, size)) for size in shape]
    if len(shape) > 1:
        block[axis] = slice(None)
    places = np.zeros(shape, bool)
    places[tuple(block)] = True
    return places


def ordinary(g, shape, axis):
    return g.data.standard_normal(shape)


def rectified(g, shape, axis):
    return np.maximum(ordinary(g, shape, axis) - g.one_of(0, 0, 1), 0)


def sparse(g, shape, axis):
    values = g.one_of(ordinary, ordinary, whole)(g, shape, axis)
    return np.where(g.data.random(shape) < g.one_of(0.002, 0.02, 0.2), values, 0)


def whole(g, shape, axis):
    reach = g.one_of(1, 9, 255, 1000, 100_000)
    return g.data.integers(-reach * g.randrange(2), reach, shape, endpoint=True).astype(float)


def one_hot(g, shape, axis):
    scores = g.data.random(shape)
    return (scores == scores.max(axis, keepdims=True)).astype(float)


def ones(g, shape, axis):
    return np.full(shape, g.one_of(1, 1, 1, 1 / 9))


def mask(g, shape, axis):
    return (_places(g, shape, axis) ^ g.chance(0.7)).astype(float)


def masked(g, shape, axis):
    return ordinary(g, shape, axis) * mask(g, shape, axis)


def log_probabilities(g, shape, axis):
    return scipy.special.log_softmax(ordinary(g, shape, axis) * g.one_of(1, 5, 10), axis)


def probabilities(g, shape, axis):
    return np.exp(log_probabilities(g, shape, axis))


def widely_scaled(g, shape, axis):
    decades = g.one_of(1, 2, 4, 8)
    return ordinary(g, shape, axis) * 10 ** g.data.uniform(-decades, decades, _part(g, shape, axis))


def far_from_zero(g, shape, axis):
    return ordinary(g, shape, axis) + g.one_of(10, 300, 1e5)


def one_outlier(g, shape, axis):
    array = g.one_of(ordinary, rectified)(g, shape, axis)
    array.flat[g.randrange(array.size)] = g.one_of(30, 1e3, -1e5, 1.7e9, 1e20)
    return array


def no_data(g, shape, axis):
    marker = g.one_of(-9999, -32768, 65535, 1e20, -1e30)
    return np.where(_places(g, shape, axis), marker, ordinary(g, shape, axis))


def from_16_bits(g, shape, axis):
    """Weights that were trained in a narrow type, which a compiler may keep them in."""
    values = g.one_of(ordinary, ordinary, sparse, widely_scaled)(g, shape, axis)
    return narrowed(values, g.one_of(np.float16, ml_dtypes.bfloat16)).astype(float)


_EITHER = (sparse, whole, one_hot, mask, masked, widely_scaled, widely_scaled, one_outlier)
DATA = (*_EITHER, rectified, probabilities, log_probabilities, far_from_zero, no_data)
WEIGHTS = (*_EITHER, ones, log_probabilities, from_16_bits, from_16_bits)
# Data and the weights that go with them.
_PAIRS = (
    (whole, whole),
    (sparse, whole),
    (one_hot, whole),
    (mask, whole),
    (mask, ones),
    (probabilities, mask),
    (probabilities, one_hot),
    (log_probabilities, mask),
)


def _with_feature(index, value):
    def kind(g, shape, axis):
        array = ordinary(g, shape, axis)
        feature = np.moveaxis(array, axis, 0)[index % shape[axis], ...]
        feature[...] = value * (1 + feature / 1000)
        return array

    return kind


def pair(g):
    """The kinds of a product's data and of its weights. At least one is hard."""
    way = g.randrange(12)
    if way == 0:  # Such as a timestamp that the model ignores.
        index = g.randrange(1 << 16)
        return _with_feature(index, g.one_of(1e4, 1.7e9, 1e20)), _with_feature(index, 0)
    if way < 5:
        return g.choice(_PAIRS)
    if way < 8:
        return g.choice(DATA), ordinary
    return ordinary if way < 10 else g.choice(DATA), g.choice(WEIGHTS)


def narrowed(array, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.asarray(np.clip(array, -limit, limit)).astype(dtype)


def draw(g, kind, dtype, shape, axis):
    return narrowed((kind if shape and all(shape) else ordinary)(g, shape, axis), dtype)
