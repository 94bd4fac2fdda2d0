"""Resize and Upsample, one axis at a time.

Coordinates are ratios of integers, so that ties and output sizes are exact for every input size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64
from onnxjit.base.errors import Fail, InvalidArgument
from onnxjit.frontend.ops.vision.interpolation import (
    LINEAR,
    blending_type,
    choose,
    cubic,
    is_inside,
    total,
)
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.analysis.shape_values import read_ratios
from onnxjit.ir.primitives import views

_MAX_REPEATS = 1024


@dataclass(frozen=True)
class Stretch:
    """One axis, from `old` elements to `new`, at a scale of `up / down`."""

    axis: int
    old: Dim
    new: Dim
    up: Dim
    down: Dim
    crop: tuple[Tensor, Tensor] | None = None
    keeps: Dim = 0  # 1 in the calls that leave this axis as it is.

    @property
    def shrinks(self) -> Dim:
        return dims.indicator(self.down - self.up - 1)

    def spread(self, vector: Tensor, like: Tensor) -> Tensor:
        return vector.reshape((self.new, *(1,) * (like.rank - self.axis - 1)))


# Where the output `i` lies in the input, as a numerator and a denominator.
Transformation = Callable[[Stretch, Dim], tuple[Dim, Dim]]


def _half_pixel(s: Stretch, i: Dim) -> tuple[Dim, Dim]:
    return (2 * i + 1) * s.down - s.up, 2 * s.up


def _unless_single(s: Stretch, usual: tuple[Dim, Dim], single: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
    many = dims.indicator(s.new - 2)
    return dims.choose(many, usual[0], single[0]), dims.choose(many, usual[1], single[1])


def _where(condition: Dim, chosen: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    if isinstance(condition, int):
        return chosen() if condition else otherwise()
    return ir.where(ir.as_tensor(condition, INT64) > 0, chosen(), otherwise())


_TRANSFORMATIONS: dict[str, Transformation] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda s, i: (
        (2 * i + 1 - s.new) * s.down + (s.old - 1) * s.up,
        2 * s.up,
    ),
    "pytorch_half_pixel": lambda s, i: _unless_single(s, _half_pixel(s, i), (0, 1)),
    "align_corners": lambda s, i: (i * (s.old - 1), dims.maximum(s.new - 1, 1)),
    "asymmetric": lambda s, i: (i * s.down, s.up),
    "tf_half_pixel_for_nn": lambda s, i: ((2 * i + 1) * s.down, 2 * s.up),
    # As a share of the crop.
    "tf_crop_and_resize": lambda s, i: _unless_single(s, (i, s.new - 1), (1, 2)),
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ir.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ir.floor(x + 0.5),
    "floor": ir.floor,
    "ceil": ir.ceil,
}


def _read_scales(scales: Tensor) -> list[tuple[Dim, Dim]]:
    ratios = [(each.numerator, each.denominator) for each in read_ratios(scales, "scale")]
    for up, down in ratios:
        if not 0 < up < down * (1 << 24):
            scale = dims.hint(up) / dims.hint(down)
            raise InvalidArgument(f"a scale must be positive and below 2^24, not {scale}")
    return ratios


def _table(values: Tensor) -> Tensor:
    """Compute per-position values once, and not for every row that uses them."""
    return values if values.foldable else views.store(values)


@op("Resize", since=11, widen=False)
class Resize:
    def __init__(
        self,
        *,
        antialias: int = 0,
        axes: Sequence[int] = (),
        coordinate_transformation_mode: str = "half_pixel",
        cubic_coeff_a: float = -0.75,
        exclude_outside: int = 0,
        extrapolation_value: float = 0.0,
        keep_aspect_ratio_policy: str = "stretch",
        mode: str = "nearest",
        nearest_mode: str = "round_prefer_floor",
    ) -> None:
        filters = {"nearest": None, "linear": LINEAR, "cubic": cubic(cubic_coeff_a)}
        self.filter = filters[choose("mode", mode, filters)]
        self.rounding = _ROUNDINGS[choose("nearest_mode", nearest_mode, _ROUNDINGS)]
        self.transformation = choose(
            "coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMATIONS
        )
        policies = ("stretch", "not_larger", "not_smaller")
        self.policy = choose("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)
        self.antialias, self.axes, self.exclude_outside = antialias, axes, exclude_outside
        self.extrapolation_value = extrapolation_value

    def __call__(
        self,
        x: Tensor,
        roi: Tensor | None = None,
        scales: Tensor | None = None,
        sizes: Tensor | None = None,
    ) -> Tensor:
        roi, scales, sizes = (None if t is None or t.size < 1 else t for t in (roi, scales, sizes))
        stretches = self._stretches(x, roi, scales, sizes)
        shape = list(x.shape)
        for each in stretches:
            shape[each.axis] = each.new
        if dims.product(shape) < 1:
            return ir.reindex(x, shape, lambda *index: index)
        if x.size < 1:
            raise Fail(f"cannot resize the empty {x} to {[dims.hint(size) for size in shape]}")
        if self.filter is None:
            return self._extrapolated(self._nearest(x, shape, stretches), stretches)
        y = x.cast(blending_type(x.dtype))
        # The last axis needs a gather for each element, so it goes when there are the fewest.
        shrinks = dims.hint(dims.product(shape)) < dims.hint(x.size)
        for each in sorted(stretches, key=lambda s: s.axis, reverse=not shrinks):
            y = self._blend(y, each)
        y = self._extrapolated(y, stretches)
        return (ir.round_even(y) if x.dtype.is_integer else y).cast(x.dtype)

    def _stretches(
        self, x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None
    ) -> list[Stretch]:
        """The axes that change."""
        axes = [x.axis(axis) for axis in self.axes or range(x.rank)]
        given = [each for each in (scales, sizes) if each is not None]
        if len(given) != 1 or len(set(axes)) != len(axes):
            raise InvalidArgument(f"give either scales or sizes, for distinct axes: {axes}")
        if not dims.same(given[0].size, len(axes)):
            raise InvalidArgument(f"{given[0]} must hold a value for each of the axes {axes}")
        old = [x.shape[axis] for axis in axes]
        ratios: list[tuple[Dim, Dim]]
        if sizes is None:
            ratios = _read_scales(given[0])
            pairs = zip(old, ratios, strict=True)
            new = [up if size == down else size * up // down for size, (up, down) in pairs]
        else:
            new, ratios = self._fit(old, sizes.dims())
        crops: list[tuple[Tensor, Tensor] | None] = [None] * len(axes)
        if self.transformation == "tf_crop_and_resize":
            if roi is None or not dims.same(roi.size, 2 * len(axes)):
                raise InvalidArgument(f"roi must hold a start and an end for the axes {axes}")
            ends = roi.cast(FLOAT64).reshape((2, len(axes)))
            crops = [(ends.at(1, i).at(0, 0), ends.at(1, i).at(0, 1)) for i in range(len(axes))]
        stretches = [
            Stretch(axis, old[i], new[i], *ratios[i], crops[i]) for i, axis in enumerate(axes)
        ]
        stretches = [replace(s, keeps=_keeps(s)) for s in stretches]
        return [s for s in stretches if s.keeps != 1]

    def _fit(self, old: list[Dim], new: list[Dim]) -> tuple[list[Dim], list[tuple[Dim, Dim]]]:
        if any(size < 0 for size in new):
            raise InvalidArgument(f"the sizes {[dims.hint(size) for size in new]} are negative")
        ratios = list(zip(new, old, strict=True))
        if self.policy == "stretch":
            return new, ratios
        up, down = ratios[0]
        for other_up, other_down in ratios[1:]:
            excess = up * other_down - other_up * down
            wins = dims.indicator(excess - 1 if self.policy == "not_larger" else -excess)
            up, down = dims.choose(wins, other_up, up), dims.choose(wins, other_down, down)
        return [(2 * size * up + down) // (2 * down) for size in old], [(up, down)] * len(old)

    def _coordinates(self, s: Stretch) -> Tensor:
        return _where(s.keeps, lambda: ir.arange(s.new).cast(FLOAT64), lambda: self._moved(s))

    def _moved(self, s: Stretch) -> Tensor:
        transform = _TRANSFORMATIONS[self.transformation]
        numerators = ir.from_index([s.new], lambda i: transform(s, i)[0]).cast(FLOAT64)
        denominator = transform(s, 0)[1]
        if s.crop is None:
            return numerators / denominator
        start, end = s.crop
        return numerators * (end - start) * (s.old - 1) / denominator + start * (s.old - 1)

    def _round(self, s: Stretch) -> Tensor:
        return self.rounding(self._coordinates(s))

    def _nearest(self, x: Tensor, shape: Sequence[Dim], stretches: Sequence[Stretch]) -> Tensor:
        def source(*index: Dim) -> list[Dim | Tensor]:
            entries: list[Dim | Tensor] = [*index]
            for s in stretches:
                if count := self._repeats(s):
                    entries[s.axis] = index[s.axis] // count
                else:
                    entries[s.axis] = s.spread(_clamped(self._round(s), s), x)
            return entries

        return ir.reindex(x, shape, source)

    def _repeats(self, s: Stretch) -> int:
        """How often each element appears, if that is all the stretch does. Otherwise 0."""
        count = dims.hint(s.up) // dims.hint(s.down)
        is_whole = 1 < count <= _MAX_REPEATS and s.new == s.old * count and s.up == s.down * count
        if not is_whole or self.transformation in ("align_corners", "tf_crop_and_resize"):
            return 0
        # The other transformations treat every element alike, so one speaks for all.
        return 0 if self._round(Stretch(s.axis, 1, count, count, 1)).array().any() else count

    def _blend(self, x: Tensor, s: Stretch) -> Tensor:
        assert self.filter is not None
        radius: Dim = self.filter.radius
        coordinates = self._coordinates(s)
        smooths = self.antialias and s.shrinks != 0
        span = dims.pick_maximum(s.up, s.down) if smooths else s.up
        radius = dims.ceildiv(radius * span, s.up) if smooths else radius
        steps = ir.from_index((2 * radius, 1), lambda tap, _: tap + 1 - radius)
        positions = ir.floor(coordinates) + steps.cast(FLOAT64)
        distances = abs(positions - coordinates)
        weights = self.filter.weight(distances * s.up / span if smooths else distances)
        if self.exclude_outside:
            weights = ir.where(is_inside(positions, s.old), weights, 0)
        if smooths or self.exclude_outside:
            weights = weights / weights.sum(0, keepdims=True)
        weights, positions = _table(weights.cast(x.dtype)), _clamped(positions, s)

        def at(tap: Dim) -> Tensor:
            return ir.take(x, positions.at(0, tap), s.axis)

        if isinstance(radius, int) and radius <= 4:
            taps = range(2 * radius)
            blended = total(at(tap) * s.spread(weights.at(0, tap), x) for tap in taps)
        else:
            weights = weights.reshape((*weights.shape, *(1,) * (x.rank - s.axis - 1)))
            blended = (ir.take(x, positions, s.axis) * weights).sum(s.axis)
        # A weight of 0 would not keep an infinite neighbour out.
        return _where(s.keeps, lambda: at(radius - 1), lambda: blended)

    def _extrapolated(self, y: Tensor, stretches: Sequence[Stretch]) -> Tensor:
        for s in stretches:
            if s.crop is not None:
                coordinates = self._coordinates(s)
                outside = _table((coordinates < 0) | (coordinates > s.old - 1))
                fill = ir.constant(self.extrapolation_value, FLOAT32).cast(y.dtype)
                y = ir.where(s.spread(outside, y), fill, y)
        return y


def _keeps(s: Stretch) -> Dim:
    if s.crop and not (s.crop[0].foldable and [end.item() for end in s.crop] == [0, 1]):
        return 0
    # An extra pass over the batch or the channels is not worth the plan that it might save.
    is_cheap = dims.hint(s.up - s.down) != 0 or (s.axis > 0 and not isinstance(s.old, int))
    reach = dims.Reach.REGION if is_cheap else dims.Reach.ITSELF
    return dims.is_zero(s.up - s.down, reach, f"keeps {s.axis}")


def _clamped(positions: Tensor, s: Stretch) -> Tensor:
    return _table(ir.clip(positions, 0, s.old - 1).cast(INT64))


@op("Resize", since=10, widen=False)
@op("Upsample", since=9, widen=False)
class ResizeByScales(Resize):
    """The first form, which counts from the corner and takes "nearest" toward the sparser grid."""

    def __init__(self, *, mode: str = "nearest") -> None:
        mode = choose("mode", "linear" if mode == "bilinear" else mode, ("nearest", "linear"))
        super().__init__(mode=mode, coordinate_transformation_mode="asymmetric")

    def __call__(self, x: Tensor, scales: Tensor) -> Tensor:  # type: ignore[override]
        return super().__call__(x, None, scales)

    def _round(self, s: Stretch) -> Tensor:
        coordinates = self._coordinates(s)
        return _where(s.shrinks, lambda: ir.ceil(coordinates), lambda: ir.floor(coordinates))


@op("Upsample", since=7, widen=False)
def upsample(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return ResizeByScales(mode=mode)(x, ir.constant(scales, FLOAT32))


@op("Upsample", widen=False)
def upsample_image(
    x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    return upsample(x, scales=(1, 1, height_scale, width_scale), mode=mode)
