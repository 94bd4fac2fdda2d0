"""The block formats of GGUF, each as a function from a block's bytes to its float32 values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT16
from onnxjit.ir import Tensor
from onnxjit.ir.dims import product


class Blocks:
    """Reads the fields of [blocks, bytes]. Every result is [blocks, values]; integers are int32."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def bytes(self, start: int, count: int, step: int = 1) -> Tensor:
        return self.data.slice(1, start, count, step).cast(INT32)

    def signed(self, start: int, count: int) -> Tensor:
        return self.data.slice(1, start, count).bitcast(INT8).cast(INT32)

    def words(self, start: int, count: int = 1, *, size: int = 2, step: int = 0) -> Tensor:
        """Little-endian integers of `size` bytes, `step` bytes apart."""
        stride = step or size
        first, *others = (self.bytes(start + i, count, stride) << (8 * i) for i in range(size))
        return sum(others, first)

    def half(self, start: int) -> Tensor:
        return _as_half(self.words(start))

    def planes(self, start: int, count: int, bits: int, group: int = 1) -> Tensor:
        """Fields of `bits` bits. Each `group` of bytes gives its lowest fields, then the next."""
        return _fields(self.bytes(start, count), bits, 8 // bits, group)


def _as_half(bits: Tensor) -> Tensor:
    return bits.cast(UINT16).bitcast(FLOAT16).cast(FLOAT32)


def _flattened(x: Tensor) -> Tensor:
    return x.reshape((x.shape[0], product(x.shape[1:])))


def _in_groups(x: Tensor, group: int) -> Tensor:
    return x.reshape((x.shape[0], x.shape[1] // group, 1, group))


def _fields(words: Tensor, bits: int, count: int, group: int = 1) -> Tensor:
    shifts = ir.constant([[bits * index] for index in range(count)], INT32)
    return _flattened(_in_groups(words, group) >> shifts & ((1 << bits) - 1))


def _repeated(x: Tensor, length: ir.Dim) -> Tensor:
    """Repeat each value so that a block has `length` of them."""
    return _flattened(x.unsqueeze(2).broadcast((*x.shape, length // x.shape[1])))


def _scaled(scales: Tensor, values: Tensor) -> Tensor:
    """Each scale covers an equal share of the values."""
    return _repeated(scales, values.shape[1]) * values.cast(FLOAT32)


def _look_up(table: Tensor, quantized: Tensor) -> Tensor:
    return _flattened(ir.take(table, quantized, 0))


@cache
def _codebooks() -> dict[str, Tensor]:
    text = resources.files(__package__).joinpath("gguf_codebooks.txt").read_text()
    tables = {}
    for section in text.split("\n\n")[1:]:
        name, header, points = section.split("\n", 2)
        levels = [int(level) for level in header.split()]
        rows = [[levels[int(digit)] for digit in point] for point in points.split()]
        tables[name] = ir.constant(rows, FLOAT32)
    return tables


def _nonlinear(quantized: Tensor) -> Tensor:
    levels = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
    return _look_up(ir.constant(levels, FLOAT32), quantized)


def _doubled_float4(quantized: Tensor) -> Tensor:
    levels = [0, 1, 2, 3, 4, 6, 8, 12]
    return _look_up(ir.constant([*levels, *(-level for level in levels)], FLOAT32), quantized)


def _five_bits(b: Blocks, start: int) -> Tensor:
    return b.planes(start + 4, 16, 4, 16) | b.planes(start, 4, 1) << 4


def _q2_k(b: Blocks) -> Tensor:
    scales, offsets = _scaled(b.half(80), b.bytes(0, 16) & 15), b.bytes(0, 16) >> 4
    return _scaled(scales, b.planes(16, 64, 2, 32)) - _repeated(_scaled(b.half(82), offsets), 256)


def _q3_k(b: Blocks) -> Tensor:
    scales = (b.planes(96, 8, 4, 8) | b.planes(104, 4, 2, 4) << 4) - 32
    quantized = b.planes(32, 64, 2, 32) | b.planes(0, 32, 1, 32) << 2
    return _scaled(_scaled(b.half(108), scales), quantized - 4)


def _affine_k(b: Blocks, quantized: Tensor) -> Tensor:
    """Q4_K and Q5_K, whose eight scales and eight offsets have six bits each."""

    def factors(which: int) -> Tensor:
        first, shared = b.bytes(4 + 4 * which, 4), b.bytes(12, 4) >> (4 * which)
        # The last four take their top two bits from the bytes of the first four.
        small = ir.concat([first & 63, (shared & 15) | (first >> 6 << 4)], 1)
        return _scaled(b.half(2 * which), small)

    return _scaled(factors(0), quantized) - _repeated(factors(1), 256)


def _q6_k(b: Blocks) -> Tensor:
    quantized = b.planes(0, 128, 4, 64) | b.planes(128, 64, 2, 32) << 4
    return _scaled(_scaled(b.half(208), b.signed(192, 16)), quantized - 32)


def _lattice(name: str, scales: Tensor, points: Tensor, negative: Tensor) -> Tensor:
    values = _scaled(scales, _look_up(_codebooks()[name], points))
    return ir.where(ir.equal(negative, 0), values, -values)


def _even_signs(seven: Tensor) -> Tensor:
    """Eight sign bits from seven: the last makes their count even."""
    parity = seven
    for shift in (4, 2, 1):
        parity ^= parity >> shift
    return _fields(seven | (parity & 1) << 7, 1, 8)


def _odd_scales(base: Tensor, steps: Tensor, unit: float = 1) -> Tensor:
    return _scaled(base, 2 * steps + 1) * unit


def _xxs(name: str, b: Blocks, points: Tensor, words: Tensor, unit: float) -> Tensor:
    scales = _odd_scales(b.half(0), words >> 28 & 15, unit)
    return _lattice(name, scales, points, _even_signs(_fields(words, 7, 4)))


def _iq2_xxs(b: Blocks) -> Tensor:
    points = _fields(b.words(2, 8, size=4, step=8), 8, 4)
    return _xxs("iq2_xxs", b, points, b.words(6, 8, size=4, step=8), 1 / 8)


def _iq2_xs(b: Blocks) -> Tensor:
    words, scales = b.words(2, 32), _odd_scales(b.half(0), b.planes(66, 8, 4), 1 / 8)
    return _lattice("iq2_xs", scales, words & 511, _even_signs(words >> 9))


def _iq2_s(b: Blocks) -> Tensor:
    scales = _odd_scales(b.half(0), b.planes(74, 8, 4), 1 / 8)
    return _lattice("iq2_s", scales, b.bytes(2, 32) | b.planes(66, 8, 2) << 8, b.planes(34, 32, 1))


def _iq3_s(b: Blocks) -> Tensor:
    scales = _odd_scales(b.half(0), b.planes(106, 4, 4))
    return _lattice("iq3_s", scales, b.bytes(2, 64) | b.planes(66, 8, 1) << 8, b.planes(74, 32, 1))


def _iq1(scales: Tensor, points: Tensor, lowered: Tensor) -> Tensor:
    shift = _repeated(0.125 - 0.25 * lowered.cast(FLOAT32), 256)
    return _scaled(scales, _look_up(_codebooks()["iq1"], points) + shift)


def _iq1_s(b: Blocks) -> Tensor:
    words = b.words(34, 8)
    points = b.bytes(2, 32) | _fields(words, 3, 4) << 8
    return _iq1(_odd_scales(b.half(0), words >> 12 & 7), points, words >> 15)


def _iq1_m(b: Blocks) -> Tensor:
    first, *others = (b.words(48 + 2 * index) >> 12 << (4 * index) for index in range(4))
    scales = _odd_scales(_as_half(sum(others, first)), _fields(b.words(48, 4), 3, 4))
    high = b.planes(32, 16, 4)
    return _iq1(scales, b.bytes(0, 32) | (high & 7) << 8, high >> 3)


def _iq4_xs(b: Blocks) -> Tensor:
    scales = (b.planes(4, 4, 4) | b.planes(2, 2, 2) << 4) - 32
    return _scaled(_scaled(b.half(0), scales), _nonlinear(b.planes(8, 128, 4, 16)))


def _tq1_0(b: Blocks) -> Tensor:
    def digits(start: int, group: int, count: int) -> Tensor:
        """A byte is a base-three fraction in fixed point."""
        powers = ir.constant([[3**index] for index in range(count)], INT32)
        return _flattened((_in_groups(b.bytes(start, group), group) * powers & 255) * 3 >> 8)

    quantized = ir.concat([digits(0, 32, 5), digits(32, 16, 5), digits(48, 4, 4)], 1)
    return _scaled(b.half(52), quantized - 1)


def _mxfp4(b: Blocks) -> Tensor:
    scales = ir.constant([2.0 ** (byte - 128) for byte in range(256)], FLOAT32)
    return _scaled(_look_up(scales, b.bytes(0, 1)), _doubled_float4(b.planes(1, 16, 4, 16)))


def _nvfp4(b: Blocks) -> Tensor:
    def halved_float8(byte: int) -> float:
        exponent, fraction = byte >> 3 & 15, byte & 7
        return (
            0 if byte == 127 else (fraction + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 11)
        )

    scales = ir.constant([halved_float8(byte) for byte in range(256)], FLOAT32)
    return _scaled(_look_up(scales, b.bytes(0, 4)), _doubled_float4(b.planes(4, 32, 4, 8)))


def _q8(start: int, b: Blocks) -> Tensor:
    return _scaled(b.half(0), b.signed(start, 32))


@dataclass(frozen=True)
class GgufFormat:
    values: int
    bytes: int
    decode: Callable[[Blocks], Tensor]


FORMATS = {
    "q1_0": GgufFormat(128, 18, lambda b: _scaled(b.half(0), 2 * b.planes(2, 16, 1) - 1)),
    "q2_0": GgufFormat(64, 18, lambda b: _scaled(b.half(0), b.planes(2, 16, 2) - 1)),
    "q4_0": GgufFormat(32, 18, lambda b: _scaled(b.half(0), b.planes(2, 16, 4, 16) - 8)),
    "q4_1": GgufFormat(32, 20, lambda b: _scaled(b.half(0), b.planes(4, 16, 4, 16)) + b.half(2)),
    "q5_0": GgufFormat(32, 22, lambda b: _scaled(b.half(0), _five_bits(b, 2) - 16)),
    "q5_1": GgufFormat(32, 24, lambda b: _scaled(b.half(0), _five_bits(b, 4)) + b.half(2)),
    "q8_0": GgufFormat(32, 34, partial(_q8, 2)),
    "q8_1": GgufFormat(32, 36, partial(_q8, 4)),
    "q2_k": GgufFormat(256, 84, _q2_k),
    "q3_k": GgufFormat(256, 110, _q3_k),
    "q4_k": GgufFormat(256, 144, lambda b: _affine_k(b, b.planes(16, 128, 4, 32))),
    "q5_k": GgufFormat(
        256, 176, lambda b: _affine_k(b, b.planes(48, 128, 4, 32) | b.planes(16, 32, 1, 32) << 4)
    ),
    "q6_k": GgufFormat(256, 210, _q6_k),
    "q8_k": GgufFormat(
        256, 292, lambda b: _scaled(b.words(0, size=4).bitcast(FLOAT32), b.signed(4, 256))
    ),
    "iq1_s": GgufFormat(256, 50, _iq1_s),
    "iq1_m": GgufFormat(256, 56, _iq1_m),
    "iq2_xxs": GgufFormat(256, 66, _iq2_xxs),
    "iq2_xs": GgufFormat(256, 74, _iq2_xs),
    "iq2_s": GgufFormat(256, 82, _iq2_s),
    "iq3_xxs": GgufFormat(
        256, 98, lambda b: _xxs("iq3_xxs", b, b.bytes(2, 64), b.words(66, 8, size=4), 1 / 4)
    ),
    "iq3_s": GgufFormat(256, 110, _iq3_s),
    "iq4_nl": GgufFormat(32, 18, lambda b: _scaled(b.half(0), _nonlinear(b.planes(2, 16, 4, 16)))),
    "iq4_xs": GgufFormat(256, 136, _iq4_xs),
    "tq1_0": GgufFormat(256, 54, _tq1_0),
    "tq2_0": GgufFormat(256, 66, lambda b: _scaled(b.half(64), b.planes(0, 64, 2, 32) - 1)),
    "mxfp4": GgufFormat(32, 17, _mxfp4),
    "nvfp4": GgufFormat(64, 36, _nvfp4),
}
