"""Products whose every step covers several places of the depth, packed into a word of 32 bits."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxjit import ir
from onnxjit.backends.cpu.gemm.micro_kernel import MicroKernelType
from onnxjit.backends.cpu.gemm.rules import addressable, packed_gemm
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, INT16, INT32, UINT8, DType
from onnxjit.codegen.isa import dot
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import linalg, views


@dataclass(frozen=True)
class PackedDot(MicroKernelType):
    part: DType

    @property
    def places(self) -> int:
        return 32 // self.part.bits

    def load_left(self, pointer: Pointer, lanes: int) -> Value:
        return pointer.cast(INT32).load().splat(lanes)

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        if self.part is UINT8:
            return dot.byte_dot(total, left, right)
        if self.part is BFLOAT16:
            return dot.bfloat_dot(total, left, right)
        return total + dot.pair_dot(left.bitcast(INT16), right.bitcast(INT16))

    def most_rows(self, vectors: int, target: Target) -> int:
        """Products of int16 need a register of their own on the way to the sum."""
        fewer = replace(target, registers=target.registers - (self.part is INT16))
        return super().most_rows(vectors, fewer)


def _in_whole_words(x: Tensor, axis: int, part: DType) -> Tensor:
    widths: list[tuple[ir.Dim, ir.Dim]] = [(0, 0)] * x.rank
    widths[axis] = (0, dims.round_up(x.shape[axis], 32 // part.bits) - x.shape[axis])
    return ir.pad(x, widths)


def joined(x: Tensor, axis: int, part: DType) -> Tensor:
    """Join neighbours along `axis` into words."""
    x, group = _in_whole_words(x, axis, part), 32 // part.bits
    parts = [x.slice(axis, place, x.shape[axis] // group, group) for place in range(group)]
    if part is BFLOAT16:
        parts = [each.cast(part).bitcast(INT16) for each in parts]
    first, *others = (
        (each.cast(INT32) & (1 << part.bits) - 1) << part.bits * place
        for place, each in enumerate(parts)
    )
    return sum(others, first)


def left_words(x: Tensor, axes: int, part: DType, machine: LoweringContext) -> Tensor:
    """Words along the last axis. Where the parts are neighbours in memory, this is only a view of
    each word's first part: so the last `axes` get their fixed strides here, not by a later copy.
    """
    group = 32 // part.bits
    moving = [axis for axis in machine.layouts.order(x) if x.shape[axis] != 1]
    if moving and moving[-1] != x.rank - 1:
        # Vectors run along memory to join the parts, and only whole words change places.
        return views.store(joined(x, -1, part))
    x = addressable(_in_whole_words(x, -1, part).cast(part), axes, machine, dense=True)
    return x.slice(-1, 0, x.shape[-1] // group, group)


def multiply_words(
    left: Tensor, right: Tensor, part: DType, total: DType, machine: LoweringContext
) -> Tensor:
    # A matrix that the batch shares is packed once.
    shared = views.repeated_axes(right) & set(range(right.rank - 2))
    packed = joined(views.first_along(right, shared), -2, part)
    packed = packed.broadcast((*right.shape[:-2], *packed.shape[-2:]))
    left = left_words(left, 1, part, machine)
    return packed_gemm(left, packed, machine, arithmetic=PackedDot(left.dtype, INT32, total, part))


def convolve_words(tensor: Tensor, padded: Tensor, part: DType, machine: LoweringContext) -> Tensor:
    """The convolution `tensor`, of an image that has its padding."""
    weights = tensor.inputs[1]
    *kernel, group_channels, features = weights.shape
    groups = padded.shape[-1] // group_channels
    grouped = padded.reshape((*padded.shape[:-1], groups, group_channels))
    image = left_words(grouped, padded.rank, part, machine)
    left = linalg.patches(image, kernel, tensor.attrs["window"]).move_axis(-2, 0)
    packed = joined(weights, -2, part)
    depth = dims.product(packed.shape[:-1])
    right = packed.reshape((depth, groups, features // groups)).move_axis(1, 0)
    words = PackedDot(left.dtype, INT32, tensor.dtype, part)
    result = packed_gemm(left, right, machine, depth_rank=len(kernel) + 1, arithmetic=words)
    return result.move_axis(0, -2).reshape(tensor.shape)
