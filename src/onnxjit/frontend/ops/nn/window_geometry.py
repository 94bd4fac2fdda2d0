"""The geometry that convolutions and pools share: kernels, strides, dilations and padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, TypeVar

from onnxjit import ir
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.ir import Dim, Operand, Tensor, dims
from onnxjit.ir.primitives.reductions import identity, reduce

T = TypeVar("T")
Pads = tuple[tuple[Dim, Dim], ...]

_MAX_OVERLAP = 9


def per_axis(name: str, values: Sequence[int], count: int, *, default: int) -> tuple[int, ...]:
    """Check an attribute with `count` entries, none of them below its default."""
    if not values:
        return (default,) * count
    if len(values) != count or min(values) < default:
        raise InvalidGraph(f"{name} must be {count} numbers of at least {default}: {list(values)}")
    return tuple(values)


def fitted(name: str, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` in terms of `shape`, which it must have."""
    if x.rank != len(shape) or not all(map(dims.same, x.shape, shape)):
        raise Fail(f"{name} must have the shape {[dims.hint(size) for size in shape]}, not {x}")
    return x.broadcast(shape)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Lay a vector along the channels of `like`, which is [batch, channels, *spatial]."""
    if values.rank != 1 or not dims.same(values.shape[0], like.shape[1]):
        raise Fail(f"{values} must hold one value for each channel of {like}")
    return values.reshape((values.shape[0], *(1,) * (like.rank - 2)))


def spatial_axes(x: Tensor) -> tuple[int, ...]:
    if x.rank < 2:
        raise Fail(f"{x} must have a batch axis and a channel axis")
    return tuple(range(2, x.rank))


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """Halve `total`. The odd element goes to the end for SAME_UPPER, and else to the start."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


class WindowAttributes(TypedDict, total=False):
    """The attributes that place the windows of every convolution and pool."""

    auto_pad: str
    dilations: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]


@dataclass(frozen=True)
class WindowGeometry:
    """How a window moves over the spatial axes of [batch, channels, *spatial]."""

    kernel: tuple[Dim, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads
    # How far the last window of each axis hangs over the padding, as under `ceil_mode`.
    overhang: tuple[Dim, ...]

    @staticmethod
    def over(
        x: Tensor,
        kernel: Sequence[Dim],
        *,
        auto_pad: str = "NOTSET",
        ceil_mode: int | None = None,
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> WindowGeometry:
        """Resolve the attributes of a node for its input `x`. Only pools have a `ceil_mode`."""
        rank, sizes = len(kernel), x.shape[2:]
        if rank < 1 or x.rank != rank + 2:
            raise Fail(f"a kernel of {rank} axes needs an input of rank {rank + 2}, not {x}")
        if any(taps < 1 for taps in kernel):
            raise InvalidGraph(f"the kernel {[dims.hint(taps) for taps in kernel]} is empty")
        strides = per_axis("strides", strides, rank, default=1)
        dilations = per_axis("dilations", dilations, rank, default=1)
        pads = per_axis("pads", pads, 2 * rank, default=0)
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations, strict=True)]
        widths: list[tuple[Dim, Dim]] = []
        overhang: list[Dim] = []
        for axis, (size, span, stride) in enumerate(zip(sizes, spans, strides, strict=True)):
            if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
                reach = (dims.ceildiv(size, stride) - 1) * stride + span
                widths.append(split_padding(dims.maximum(reach - size, 0), auto_pad))
            elif auto_pad in ("NOTSET", ""):
                widths.append((pads[axis], pads[rank + axis]))
            elif auto_pad == "VALID":
                widths.append((0, 0))
            else:
                raise InvalidGraph(f'"{auto_pad}" is not a value of auto_pad')
            if ceil_mode is None or auto_pad.startswith("SAME"):
                overhang.append(0)
                continue
            # As in ONNX's shape inference, a pool whose input is a little short has one window.
            missing = span - size - sum(widths[-1])
            rounds_up = 1 if ceil_mode else dims.indicator(missing - 1, dims.Reach.INSTRUCTION)
            overhang.append(rounds_up * _overhang(size, span, stride, *widths[-1]))
        return WindowGeometry(tuple(kernel), strides, dilations, tuple(widths), tuple(overhang))

    @property
    def window_axes(self) -> tuple[int, ...]:
        """The axes of `windows` that run within a window."""
        return tuple(range(-len(self.kernel), 0))

    def fold(self, x: Tensor, combine: str) -> Tensor:
        """Reduce each window with "add" or "maximum". Padding adds nothing."""
        axes = range(len(self.kernel))
        if any(self._is_past_input(x, axis) for axis in axes):
            return self._cut_to(x)._fold(x, combine)
        return self._fold(x, combine)

    def _is_past_input(self, x: Tensor, axis: int) -> bool:
        span = (self.kernel[axis] - 1) * self.dilations[axis] + 1
        return dims.hint(span) > 2 * dims.hint(self.pads[axis][0] + x.shape[2 + axis])

    def _cut_to(self, x: Tensor) -> WindowGeometry:
        """Drop the taps that lie behind the input in every window: some pools dwarf their image."""
        kernel, pads = list(self.kernel), list(self.pads)
        for axis, ((before, after), gap) in enumerate(zip(self.pads, self.dilations, strict=True)):
            # Padding must not become negative.
            spare = (after + self.overhang[axis]) // gap
            needed = dims.maximum(1, dims.ceildiv(before + x.shape[2 + axis], gap))
            dropped = dims.maximum(0, dims.minimum(spare, self.kernel[axis] - needed))
            kernel[axis] -= dropped
            pads[axis] = (before, after + self.overhang[axis] - dropped * gap)
        return WindowGeometry(
            tuple(kernel), self.strides, self.dilations, tuple(pads), (0,) * len(pads)
        )

    def _fold(self, x: Tensor, combine: str) -> Tensor:
        axes = range(len(self.kernel))
        # Where windows overlap a lot, going one axis at a time shares work between them.
        overlap = dims.product(self.kernel) // dims.product(self.strides)
        for group in [[axis] for axis in axes] if dims.hint(overlap) > _MAX_OVERLAP else [axes]:
            part = self._along(group)
            x = reduce(combine, part.windows(x, identity(combine, x.dtype)), part.window_axes)
        return x

    def _along(self, axes: Sequence[int]) -> WindowGeometry:
        def only(values: Sequence[T], neutral: T) -> tuple[T, ...]:
            return tuple(value if axis in axes else neutral for axis, value in enumerate(values))

        moves = only(self.kernel, 1), only(self.strides, 1), self.dilations
        return WindowGeometry(*moves, only(self.pads, (0, 0)), only(self.overhang, 0))

    def windows(self, x: Tensor, fill: Operand) -> Tensor:
        """[batch, channels, *positions, *kernel], with `fill` outside `x`."""
        widths = [(a, b + more) for (a, b), more in zip(self.pads, self.overhang, strict=True)]
        padded = ir.pad(x, [(0, 0), (0, 0), *widths], fill)
        return ir.windows(padded, 2, self.kernel, self.strides, self.dilations)


def _overhang(size: Dim, span: Dim, stride: int, before: Dim, after: Dim) -> Dim:
    padded = before + size + after
    # A window that would start behind the input is dropped.
    last = dims.minimum(dims.ceildiv(padded - span, stride), (before + size - 1) // stride)
    return dims.maximum(last * stride + span - padded, 0)
