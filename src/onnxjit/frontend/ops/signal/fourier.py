"""Fourier transforms.

A short transform is one matmul. A long one is split into short ones (Cooley and Tukey),
and if its length has no small factor, or varies, it becomes a convolution of a power of two
(Bluestein). Inside, a signal is [rows, parts, length], where the parts are real and imaginary.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT64, DType
from onnxjit.base.errors import Fail, InvalidArgument
from onnxjit.frontend.ops.nn.window_geometry import fitted
from onnxjit.frontend.ops.vision.interpolation import total
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims

_MAX_BUTTERFLIES = 12
_MAX_DIRECT_LENGTH = 128
_MAX_RADIX = 32
FORWARD, INVERSE = -1, 1


def _roots(turns: Tensor, period: Dim, sign: int, dtype: DType) -> Tensor:
    """`exp(sign * 2 pi i * turns / period)` for integers, with the parts on a new axis -2."""
    angle = ir.remainder(turns, period).cast(FLOAT64) * (sign * math.tau) / period
    # Quarter turns are exact, so that a real bin has no imaginary noise to flip its phase.
    parts = [ir.where(abs(part) < 1e-15, 0, part) for part in (ir.cos(angle), ir.sin(angle))]
    return ir.stack([part.cast(dtype) for part in parts], -2)


def _times_i(z: Tensor) -> Tensor:
    return z.slice(-2, 1, 2, -1) * ir.constant([[-1], [1]], z.dtype)


def _multiply(z: Tensor, factor: Tensor) -> Tensor:
    if z.shape[-2] == 1:
        return z * factor
    return z * factor.slice(-2, 0, 1) + _times_i(z) * factor.slice(-2, 1, 1)


def _matrix(length: Dim, bins: Dim, parts: Dim, sign: int, dtype: DType) -> Tensor:
    """[parts, length, 2, bins]: what each element adds to each bin."""
    roots = _roots(ir.from_index((length, bins), lambda j, k: j * k), length, sign, dtype)
    return ir.stack([roots, _times_i(roots)][: dims.hint(parts)])


def _transform(z: Tensor, sign: int) -> Tensor:
    rows, parts, length = z.shape
    if length <= (2 * _MAX_RADIX if isinstance(length, int) else _MAX_DIRECT_LENGTH):
        matrix = _matrix(length, length, parts, sign, z.dtype).reshape((parts * length, 2 * length))
        return (z.reshape((rows, parts * length)) @ matrix).reshape((rows, 2, length))
    radices = [radix for radix in range(2, _MAX_DIRECT_LENGTH + 1) if length % radix == 0]
    if not radices or not isinstance(length, int):
        return _by_convolution(z, sign)
    best = min(_MAX_RADIX, math.isqrt(dims.hint(length)))
    radix = max((each for each in radices if each <= best), default=radices[0])
    rest = length // radix
    matrix = _matrix(radix, radix, parts, sign, z.dtype).permute((3, 2, 0, 1))
    mixed = matrix.reshape((2 * radix, parts * radix)) @ z.reshape((rows, parts * radix, rest))
    return _combined(mixed.reshape((rows, radix, 2, rest)), sign, _transform)


def _by_butterflies(z: Tensor, sign: int) -> Tensor:
    """The element-wise FFT, one prime factor at a time. It rounds as FFT libraries do."""
    rows, parts, length = z.shape
    radix = next((each for each in range(2, dims.pin(length)) if length % each == 0), length)
    rest = length // radix
    pieces = z.reshape((rows, 1, parts, radix, rest))
    bins = ir.from_index((radix, 1), lambda k, _: k)
    mixed = total(
        _multiply(pieces.at(3, j), _roots(bins * j, radix, sign, z.dtype))
        for j in range(dims.pin(radix))
    )
    return mixed.at(3, 0).transposed if rest == 1 else _combined(mixed, sign, _by_butterflies)


def _combined(mixed: Tensor, sign: int, transform: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Finish a transform of [rows, radix, 2, rest] whose first factor is done."""
    rows, radix, _, rest = mixed.shape
    turns = ir.from_index((radix, rest), lambda k, j: k * j)
    turned = _multiply(mixed, _roots(turns, radix * rest, sign, mixed.dtype))
    result = transform(turned.reshape((rows * radix, 2, rest)), sign).reshape(mixed.shape)
    return result.move_axis(1, -1).reshape((rows, 2, radix * rest))


def _by_convolution(z: Tensor, sign: int) -> Tensor:
    length = z.shape[2]
    size = 1 << (2 * dims.hint(length) - 2).bit_length()
    # The comparison is also the guard under which this size serves other lengths.
    while size < 2 * length - 1:
        size *= 2
    chirp = _roots(ir.from_index([length], lambda j: j * j), 2 * length, sign, z.dtype)
    distances = ir.from_index((1, size), lambda _, j: dims.minimum(j, size - j))
    response = _transform(_roots(distances * distances, 2 * length, -sign, z.dtype), FORWARD)
    padded = ir.pad(_multiply(z, chirp), [(0, 0), (0, 0), (0, size - length)])
    spectrum = _multiply(_transform(padded, FORWARD), response / size)
    return _multiply(_transform(spectrum, INVERSE).slice(2, 0, length), chirp)


def fourier(signal: Tensor, sign: int, *, onesided: bool) -> Tensor:
    """Transform [..., length, parts] into [..., bins, 2], without scaling."""
    *leading, length, parts = signal.shape
    rows, bins = dims.product(leading), length // 2 + 1 if onesided else length
    planar = signal.reshape((rows, length, parts)).transposed
    if parts == 2 and isinstance(length, int) and length <= _MAX_BUTTERFLIES:
        result = _by_butterflies(planar, sign).slice(2, 0, bins).transposed
    # A one-sided real transform needs a quarter of the matrix, so it stays direct for longer.
    elif length <= _MAX_DIRECT_LENGTH * (4 if onesided and isinstance(length, int) else 1):
        matrix = _matrix(length, bins, parts, sign, signal.dtype).permute((1, 0, 3, 2))
        result = signal.reshape((rows, length * parts)) @ matrix.reshape((length * parts, bins * 2))
    else:
        result = _transform(planar, sign).slice(2, 0, bins).transposed
    return result.reshape((*leading, bins, 2))


def _checked_signal(x: Tensor, *, real: bool) -> Tensor:
    if x.rank < 2 or not 1 <= x.shape[-1] <= (1 if real else 2):
        raise Fail(f"the last axis of {x} must have size {'1 with onesided' if real else '1 or 2'}")
    return x.broadcast((*x.shape[:-1], dims.pin(x.shape[-1])))


def _resized(signal: Tensor, length: Dim) -> Tensor:
    """Cut [..., length, parts] short, or fill it up with zeros."""
    kept = dims.pick_minimum(length, signal.shape[-2])
    widths = [*[(0, 0)] * (signal.rank - 2), (0, length - kept), (0, 0)]
    return ir.pad(signal.slice(-2, 0, kept), widths)


def _positive(name: str, value: Dim) -> Dim:
    if value < 1:
        raise InvalidArgument(f"{name} must be positive, not {dims.hint(value)}")
    return value


@op("DFT", since=17)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    x, axis = _checked_signal(x, real=bool(onesided and not inverse)), x.axis(axis)
    if axis == x.rank - 1:
        raise InvalidArgument(f"the last axis of {x} holds the parts, and cannot be transformed")
    signal = x.move_axis(axis, -2)
    length = 2 * (signal.shape[-2] - 1) if inverse and onesided else signal.shape[-2]
    length = _positive("dft_length", length if dft_length is None else dft_length.dim())
    if not inverse:
        result = fourier(_resized(signal, length), FORWARD, onesided=bool(onesided))
    elif onesided:
        # In the real part, the missing bins add as much as their mirror images do.
        bins = ir.arange(length).unsqueeze(1)
        copies = ir.where((bins > 0) & (bins * 2 < length), ir.full((), 2, x.dtype), 1)
        half = _resized(_resized(signal, length // 2 + 1), length)
        result = fourier(half * copies, INVERSE, onesided=False).slice(-1, 0, 1) / length
    else:
        result = fourier(_resized(signal, length), INVERSE, onesided=False) / length
    return result.move_axis(-2, axis)


@op("DFT", since=20)
def dft_with_axis_input(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = -2 if axis is None else axis.item()
    return dft(x, dft_length, axis=along, inverse=inverse, onesided=onesided)


@op("STFT", since=17)
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal.unsqueeze(-1) if signal.rank == 2 else signal
    if signal.rank != 3:
        raise Fail(f"the signal must be [batch, samples, parts], not {signal}")
    signal = _checked_signal(signal, real=bool(onesided))
    batch, samples, parts = signal.shape
    length = samples if window is None else window.size
    length = _positive("frame_length", length if frame_length is None else frame_length.dim())
    step = _positive("frame_step", frame_step.dim())
    if samples < length:
        raise InvalidArgument(f"a frame of {dims.hint(length)} does not fit the signal {signal}")
    shape = (batch, (samples - length) // step + 1, length, parts)
    frames = ir.reindex(signal, shape, lambda n, frame, i, part: (n, frame * step + i, part))
    if window is not None:
        frames = frames * fitted("window", window, (length,)).unsqueeze(1)
    return fourier(frames, FORWARD, onesided=bool(onesided))
