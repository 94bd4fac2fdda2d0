"""GEMMs by dot-product instructions, such as VNNI's.

A word of 32 bits holds several neighbours along K, and one instruction multiplies them all.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.packing import addressable, pack_panels, pad_to_multiple
from onnxjit.backends.cpu.gemm.rules import multiply_panels
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT32, INT16, INT32, UINT8, DType
from onnxjit.codegen.isa import dot
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import linalg, views


@dataclass(frozen=True)
class PackedDot(MicroKernelType):
    element: DType  # Of the values in a word: UINT8, INT16 or BFLOAT16.

    @staticmethod
    def of(element: DType) -> PackedDot:
        return PackedDot(INT32, INT32, FLOAT32 if element is BFLOAT16 else INT32, element)

    @property
    def k_per_element(self) -> int:
        return 32 // self.element.bits

    def pack(
        self, left: Tensor, right: Tensor, k_rank: int, context: LoweringContext
    ) -> tuple[Tensor, Tensor]:
        assert k_rank == 1, "`convolve` packs an image before it takes the windows"
        # A matrix that the batch shares is packed once.
        shared = views.repeated_axes(right) & set(range(right.rank - 2))
        words = self.join(views.first_along(right, shared), -2)
        words = words.broadcast((*right.shape[:-2], *words.shape[-2:]))
        return super().pack(self.left_words(left, 1, context), words, k_rank, context)

    def join(self, x: Tensor, axis: int) -> Tensor:
        """Join neighbours along `axis` into words."""
        per_word, bits = self.k_per_element, self.element.bits
        x = pad_to_multiple(x, axis, per_word)
        fields = [x.slice(axis, n, x.shape[axis] // per_word, per_word) for n in range(per_word)]
        if self.element is BFLOAT16:
            fields = [field.cast(BFLOAT16).bitcast(INT16) for field in fields]
        mask = (1 << bits) - 1
        first, *others = ((f.cast(INT32) & mask) << (bits * n) for n, f in enumerate(fields))
        return sum(others, first)

    def left_words(self, x: Tensor, axes: int, context: LoweringContext) -> Tensor:
        """Words along the last axis, with fixed strides along the last `axes`.

        Where a word's values are neighbours in memory, this is only a view of the first of them.
        A later copy would lose the others.
        """
        moving = [axis for axis in context.layouts.order(x) if x.shape[axis] != 1]
        if moving and moving[-1] != x.rank - 1:
            # Vectors run along memory to join the values, and only whole words change places.
            return views.store(self.join(x, -1))
        per_word = self.k_per_element
        padded = pad_to_multiple(x, -1, per_word).cast(self.element)
        x = addressable(padded, axes, context, dense=True)
        return x.slice(-1, 0, x.shape[-1] // per_word, per_word)

    def operand_registers(self, vectors: int, target: Target) -> int:
        """Products of int16 need a register of their own on the way to the accumulator."""
        return super().operand_registers(vectors, target) + (self.element is INT16)

    def load_left(self, pointer: Pointer, lanes: int) -> Value:
        return pointer.cast(INT32).load().splat(lanes)

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        if self.element is UINT8:
            return dot.byte_dot(accumulator, left, right)
        if self.element is BFLOAT16:
            return dot.bfloat_dot(accumulator, left, right)
        return accumulator + dot.pair_dot(left.bitcast(INT16), right.bitcast(INT16))


def convolve(tensor: Tensor, padded: Tensor, kind: PackedDot, context: LoweringContext) -> Tensor:
    """The convolution `tensor`, of an image that has its padding. Words run along the channels."""
    weights = tensor.inputs[1]
    *kernel, group_channels, features = weights.shape
    groups = padded.shape[-1] // group_channels
    grouped = padded.reshape((*padded.shape[:-1], groups, group_channels))
    image = kind.left_words(grouped, padded.rank, context)
    left = linalg.patches(image, kernel, tensor.attrs["window"]).move_axis(-2, 0)
    words = kind.join(weights, -2)
    k, n = dims.product(words.shape[:-1]), features // groups
    right = words.reshape((k, groups, n)).move_axis(1, 0)
    panels = pack_panels(right, kind.panel_width(n, context.target))
    result = multiply_panels(left, panels, n, len(kernel) + 1, kind, context)
    return result.move_axis(0, -2).reshape(tensor.shape)
