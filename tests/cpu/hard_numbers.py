"""Data and weights on both sides of what the guards of the shortcuts let through.

Each kind takes a generator and a shape with the summed features on axis 1, and draws its own
degree of hardness. So a few draws land just inside a guard, where the error is largest.
"""

import numpy as np


def _normal(random, shape):
    return random.standard_normal(shape)


def _by_feature(shape):
    return (1, shape[1], *(1,) * (len(shape) - 2))


def _by_row(shape):
    return (shape[0], 1, *shape[2:])


def _spread(random, shape):
    return np.exp(random.uniform(0.3, 2.5) * _normal(random, shape))


def _kept(random, shape):
    return random.random(shape) < 10 ** random.uniform(-2, 0)


def _outliers(random, shape):
    rare = random.random(shape) < 10 ** random.uniform(-4, -2)
    return np.where(rare, 10 ** random.uniform(0.5, 4, shape), 1)


def _groups(random, shape):
    """Each row or pixel is strong in one of a few groups of features."""
    count = random.integers(2, 5)
    group = np.arange(shape[1]).reshape(_by_feature(shape)) * count // shape[1]
    is_own = group == random.integers(count, size=_by_row(shape))
    return np.where(is_own, 1, random.choice([0, 0, 0.01, 0.1]))


def _ignored_groups(random, shape):
    """Half of the columns are weak in the first features."""
    weights = _normal(random, shape)
    weights[::2, : shape[1] // random.choice([2, 4, 8])] *= random.choice([0, 1e-4, 0.01, 0.2])
    return weights


def _uneven_taps(random, shape):
    taps = np.exp(random.uniform(0.3, 1) * _normal(random, (shape[0], 1, *shape[2:])))
    return _normal(random, shape) * taps


def _near_identity(random, shape):
    weights = _normal(random, shape) * 10 ** random.uniform(-2, -0.5)
    own = np.arange(min(shape[:2]))
    weights[(own, own, *(size // 2 for size in shape[2:]))] += 1
    return weights


def _waves(random, shape):
    places = np.arange(np.prod(shape[1:])).reshape(shape[1:])
    return np.sin(np.multiply.outer(random.uniform(0.05, 3, shape[0]), places) + 0.3)


DATA = {
    "normal": _normal,
    "rectified": lambda r, s: np.maximum(_normal(r, s) - r.uniform(0, 2), 0),
    "far from zero": lambda r, s: _normal(r, s) + 10 ** r.uniform(0, 4),
    "constant": lambda r, s: np.broadcast_to(r.random((s[0], *(1,) * (len(s) - 1))), s),
    "sparse": lambda r, s: _normal(r, s) * _kept(r, s),
    "binary": lambda r, s: _kept(r, s) * 1.0,
    "holes": lambda r, s: _normal(r, s) * (r.random(_by_row(s)) < r.uniform(0.2, 0.9)),
    "heavy tails": lambda r, s: _normal(r, s) * _spread(r, s),
    "uneven features": lambda r, s: _normal(r, s) * _spread(r, _by_feature(s)),
    "uneven rows": lambda r, s: _normal(r, s) * _spread(r, _by_row(s)),
    "outliers": lambda r, s: _normal(r, s) * _outliers(r, s),
    "groups": lambda r, s: _normal(r, s) * _groups(r, s),
    "tiny": lambda r, s: _normal(r, s) * 10 ** r.uniform(-25, -10),
    "huge": lambda r, s: _normal(r, s) * 10 ** r.uniform(15, 25),
}
WEIGHTS = {
    "normal": _normal,
    "uniform": lambda r, s: r.uniform(-1, 1, s),
    "positive": lambda r, s: r.uniform(r.uniform(0, 0.7), 1, s),
    "constant": lambda r, s: np.full(s, r.random()),
    "heavy tails": lambda r, s: _normal(r, s) * np.exp(r.uniform(0.3, 1) * _normal(r, s)),
    "uneven features": lambda r, s: _normal(r, s) * _spread(r, _by_feature(s)),
    "uneven filters": lambda r, s: (
        _normal(r, s) * np.exp(_normal(r, (*s[:2], *(1,) * len(s[2:]))) / 2)
    ),
    "uneven taps": _uneven_taps,
    "pruned": lambda r, s: _normal(r, s) * (r.random(s) > 10 ** r.uniform(-2.5, -0.5)),
    "ignored groups": _ignored_groups,
    "near identity": _near_identity,
    "waves": _waves,
}
