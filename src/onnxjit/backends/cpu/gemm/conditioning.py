"""The bound on a sum's error, and what weights must be like before a shortcut may take them.

The shortcuts are the paired GEMM and Winograd's convolution. They mix the terms of a sum, so their
error follows the largest of those. That is harmless only if every result also has many terms of a
fair size. The weights' share in this is measured here, once; each shortcut tests its data against
those figures as it runs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.passes.rewrite.engine import Declined

# No result may be off by more than this share of the sum of the magnitudes of its own terms.
TOLERANCE = 1e-5
ROUNDING = 2.0**-24
# Equal terms all round the same way, so a float32 sum of n of them may be off by 2.2e-8 * n of
# itself. A longer sum is cut into K blocks, each of which starts from zero.
MAX_SEQUENTIAL_TERMS = 384
# Stronger weights earn no more trust, since single large terms then set the worst error.
MAX_STRENGTH = 27 / 64
# A sum of this many terms is not made tiny by a chance run of small weights.
MIN_TERMS = 12

# Within these, scaled data neither overflow nor lose their squares.
_MIN_CHANNEL_SCALE, _MIN_COLUMN_SCALE, _MAX_COLUMN_SCALE = 2.0**-56, 2.0**-120, 2.0**40
# Of n random weights, the k-th smallest is near k/n of their mean. This much less is by design.
_CHANCE_FACTOR, _CHANCE_COUNT = 5, 2
# Magnitudes whose quartiles are this close round alike, so that their errors add up.
_MIN_QUARTILE_RATIO = 1.05
# So many columns are studied at a time, which stay in the cache.
_BLOCK_COLUMNS = 32


@dataclass(frozen=True)
class Conditioning:
    """Each weight is `channel_scale * balanced * column_scale`, where `balanced` is near 1 in size.

    Scales are powers of two, or 0 where all the weights are. The other figures are those of the
    worst column.
    """

    channel_scales: Array
    column_scales: Array
    # For each channel, the largest mean square that its balanced weights have in any column.
    channel_peaks: Array
    # The mean magnitude of the balanced weights at one tap, up to MAX_STRENGTH.
    strength: float
    # Weights that do not count: those smaller than chance explains, and whole numbers, whose sums
    # must be exact.
    weak_count: int


@np.errstate(all="ignore")
def measure(weights: Array) -> Conditioning | Declined:
    """`weights` are float32, as [taps, channels, columns]."""
    squares = np.einsum("tcf,tcf->cf", weights, weights, dtype=np.float64) / len(weights)
    channel_scales, column_scales = _find_scales(squares)
    live_channels, live_columns = channel_scales != 0, column_scales != 0
    if not (
        live_columns.any()
        and channel_scales[live_channels].min() >= _MIN_CHANNEL_SCALE
        and column_scales[live_columns].min() >= _MIN_COLUMN_SCALE
        and column_scales.max() <= _MAX_COLUMN_SCALE
    ):
        return Declined("the weights are zero, extreme or not finite")
    squares *= np.square(inverse(column_scales))
    peaks = squares.max(axis=1) * np.square(inverse(channel_scales))
    channel_scales, column_scales = channel_scales.astype("f4"), column_scales.astype("f4")
    strength, weak_count = MAX_STRENGTH, 0
    count = len(weights) * np.count_nonzero(live_channels)
    ranks = np.arange(count, dtype=np.float32)
    # For a column's weights in order of size: the share of their mean below which each is weak.
    floor = (ranks - _CHANCE_COUNT) / np.float32(_CHANCE_FACTOR * count)
    by_column = np.moveaxis(weights, -1, 0)
    for start in range(0, len(by_column), _BLOCK_COLUMNS):
        columns = slice(start, start + _BLOCK_COLUMNS)
        sizes = np.abs(by_column[columns], order="C")
        sizes *= sizes != np.rint(sizes)  # Whole numbers count as zeros.
        sizes *= inverse(column_scales[columns, None, None])
        sizes *= inverse(channel_scales)
        if not (live_columns[columns].all() and live_channels.all()):
            sizes = sizes[live_columns[columns]][..., live_channels]
        means = sizes.mean(axis=-1)
        sizes = np.sort(sizes.reshape((-1, count)))
        if not (sizes[:, count * 3 // 4] > sizes[:, count // 4] * _MIN_QUARTILE_RATIO).all():
            return Declined("the weights are mostly zero, whole or of one size")
        too_small = (sizes < means.mean(axis=1, keepdims=True) * floor).any(axis=0)
        weak_count = max(weak_count, int(np.flatnonzero(too_small).max(initial=-1)) + 1)
        strength = float(means.min(initial=strength))
    return Conditioning(channel_scales, column_scales, peaks, strength, weak_count)


def inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def _find_scales(squares: Array) -> tuple[Array, Array]:
    channels, columns = squares.shape
    column_scales = _power_near_root(squares.mean(axis=0))
    channel_scales = _power_near_root(squares @ np.square(inverse(column_scales)) / columns)
    if channel_scales.min() >= 1 / 4 and channel_scales.max() <= 4:
        channel_scales[:] = 1  # GEMMs that read one tensor can then share its scaled rows.
    # At most 1, so that scaling the data never overflows.
    channel_scales *= inverse(channel_scales.max(keepdims=True))
    return channel_scales, _power_near_root(np.square(inverse(channel_scales)) @ squares / channels)


def _power_near_root(mean_squares: Array) -> Array:
    return np.exp2(np.rint(np.log2(mean_squares) / 2))
