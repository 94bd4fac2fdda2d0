"""Windows and filter banks for spectrograms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64
from onnxjit.base.errors import InvalidArgument
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims

_BIN_IN_SPECTRUM = ir.Check(InvalidArgument, "a band edge is in the bin {value} of {limit}")


def _count(name: str, size: Tensor) -> Dim:
    count = size.dim()
    if count < 0:
        raise InvalidArgument(f"{name} must not be negative, and it is {dims.hint(count)}")
    return count


def _cosine_sum(size: Tensor, terms: Sequence[float], periodic: int, datatype: int) -> Tensor:
    count = _count("size", size)
    angle = ir.arange(count).cast(FLOAT64) * math.tau / (count if periodic else count - 1)
    waves = [ir.cos(angle * order) * term for order, term in enumerate(terms)]
    return sum(waves[1:], ir.full((), terms[0], FLOAT64)).cast(dtypes.from_number(datatype))


@op("HannWindow", since=17)
def hann_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@op("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@op("HammingWindow", since=17)
def exact_hamming_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (25 / 46, -21 / 46), periodic, output_datatype)


@op("HammingWindow", since=29)
def hamming_window(
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)


@op("MelWeightMatrix", since=17, widen=False)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands, length = _count("num_mel_bins", num_mel_bins), _count("dft_length", dft_length)
    bins, result = length // 2 + 1, dtypes.from_number(output_datatype)
    real = FLOAT32 if result is FLOAT32 else FLOAT64
    # The mel scale's constant factor cancels on the way back to hertz.
    low, high = (
        ir.log1p(edge.reshape(()).cast(FLOAT64) / 700)
        for edge in (lower_edge_hertz, upper_edge_hertz)
    )
    hertz = ir.expm1(ir.arange(bands + 2).cast(FLOAT64) * ((high - low) / (bands + 2)) + low) * 700
    edges = ir.floor(hertz * (length + 1) / sample_rate.reshape(()).cast(FLOAT64)).cast(INT64)
    edges = ir.require(edges, (edges >= 0) & (edges <= bins), _BIN_IN_SPECTRUM, bins).cast(real)
    left, peak, right = (edges.slice(0, start, bands) for start in range(3))
    position = ir.arange(bins).cast(real).unsqueeze(1)
    rising = (position - left) * (1 / (peak - left))
    falling = (right - position) * (1 / (right - peak))
    slopes = ir.maximum(ir.where(position < peak, rising, falling), 0)
    return ir.where(ir.equal(position, peak), 1, slopes).cast(result)
