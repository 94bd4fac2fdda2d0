"""Convolutions through cuDNN."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import c_int, c_size_t, c_void_p
from functools import lru_cache
from typing import Any, NamedTuple

from onnxjit.backends.cuda.device.driver import Device
from onnxjit.backends.cuda.device.memory import DeviceBlock
from onnxjit.backends.cuda.libraries.cublas import one_and_zero
from onnxjit.backends.cuda.libraries.loading import Library
from onnxjit.backends.cuda.options import Options
from onnxjit.base.dtypes import FLOAT32, FLOAT64, DType
from onnxjit.base.errors import EPFail
from onnxjit.ir.dims import Dim, Shape, product

_KINDS = ("Tensor", "Filter", "Convolution")
CUDNN = Library(
    "cudnn",
    "cudnnGetErrorString",
    {
        "cudnnCreate": [c_void_p],
        "cudnnDestroy": [c_void_p],
        "cudnnSetStream": [c_void_p, c_void_p],
        **{f"cudnnCreate{kind}Descriptor": [c_void_p] for kind in _KINDS},
        **{f"cudnnDestroy{kind}Descriptor": [c_void_p] for kind in _KINDS},
        "cudnnSetTensorNdDescriptorEx": [c_void_p, c_int, c_int, c_int, c_void_p],
        "cudnnSetFilterNdDescriptor": [c_void_p, c_int, c_int, c_int, c_void_p],
        "cudnnSetConvolutionNdDescriptor": [c_void_p, c_int, *[c_void_p] * 3, c_int, c_int],
        "cudnnSetConvolutionGroupCount": [c_void_p, c_int],
        "cudnnSetConvolutionMathType": [c_void_p, c_int],
        "cudnnGetConvolutionForwardWorkspaceSize": [*[c_void_p] * 5, c_int, c_void_p],
        "cudnnGetConvolutionForwardAlgorithm_v7": [*[c_void_p] * 5, c_int, c_void_p, c_void_p],
        "cudnnFindConvolutionForwardAlgorithmEx": [
            *([c_void_p] * 8),
            *(c_int, c_void_p, c_void_p, c_void_p, c_size_t),
        ],
        "cudnnConvolutionForward": [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3],
    },
)
_TYPES = {FLOAT32: 0, FLOAT64: 1}
_CROSS_CORRELATION = 1
# Unless it is told to use FMA instructions only, cuDNN rounds float32 to TF32.
_DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 1, 3
# IMPLICIT_PRECOMP_GEMM, IMPLICIT_GEMM and GEMM. The others are FFT and Winograd, which would
# spread a NaN or an infinity over a tile.
_ALGORITHMS = (1, 0, 2)
_MAX_RANKED = 16
_SMALL_WORKSPACE, _LARGE_WORKSPACE = 32 << 20, 512 << 20
_MAX_ELEMENTS = (1 << 31) - 1
_MAX_PROBLEMS = 1024


class Ranked(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t"""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", ctypes.c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


class Convolution(NamedTuple):
    """Shapes name the channels second, as cuDNN wants them, wherever they lie in memory."""

    dtype: DType
    source: Shape
    weights: Shape
    result: Shape
    channels_last: bool
    pads: Shape
    strides: Shape
    dilations: Shape

    @property
    def summed_size(self) -> Dim:
        """0 if each result is a sum of nothing, as when the windows cover only padding."""
        return product(self.weights[1:]) * product(self.source[2:])


def _ints(values: Sequence[Any]) -> Any:
    if max(values) > _MAX_ELEMENTS:
        raise EPFail(f"cuDNN takes no size past 2^31, as in {list(values)}")
    return (c_int * len(values))(*values)


class Descriptors:
    """A convolution as cuDNN sees it, and the algorithm once one is chosen."""

    def __init__(self, problem: Convolution, math_type: int, device: Device) -> None:
        kind, layout, rank = _TYPES[problem.dtype], problem.channels_last, len(problem.source)
        self.problem, self.math_type = problem, math_type
        self.choice: tuple[int, int] | None = None  # The algorithm, and its workspace in bytes.

        def create(name: str) -> int:
            handle = CUDNN.create(f"cudnnCreate{name}Descriptor")
            device.when_dropped(self, CUDNN.call, f"cudnnDestroy{name}Descriptor", handle)
            return handle

        self.all = x, weights, window, y = [
            create(name) for name in ("Tensor", "Filter", "Convolution", "Tensor")
        ]
        for tensor, shape in ((x, problem.source), (y, problem.result)):
            CUDNN.call("cudnnSetTensorNdDescriptorEx", tensor, layout, kind, rank, _ints(shape))
        CUDNN.call(
            "cudnnSetFilterNdDescriptor", weights, kind, layout, rank, _ints(problem.weights)
        )
        geometry = map(_ints, (problem.pads, problem.strides, problem.dilations))
        CUDNN.call(
            "cudnnSetConvolutionNdDescriptor", window, rank - 2, *geometry, _CROSS_CORRELATION, kind
        )
        CUDNN.call("cudnnSetConvolutionGroupCount", window, problem.source[1] // problem.weights[1])
        CUDNN.call("cudnnSetConvolutionMathType", window, math_type)


# Each with the offsets of its first image in the source and in the result, in bytes.
MicroBatches = list[tuple[Descriptors, int, int]]


class Cudnn:
    def __init__(self, stream: int, device: Device, options: Options) -> None:
        self._device, self._options = device, options
        self._handle = CUDNN.create("cudnnCreate")
        device.when_dropped(self, CUDNN.call, "cudnnDestroy", self._handle)
        CUDNN.call("cudnnSetStream", self._handle, stream)
        float32_math = _TENSOR_OP_MATH if options.use_tf32 else _FMA_MATH

        @lru_cache(_MAX_PROBLEMS)
        def describe(problem: Convolution) -> Descriptors:
            math_type = float32_math if problem.dtype is FLOAT32 else _DEFAULT_MATH
            return Descriptors(problem, math_type, device)

        self._describe = describe

    def prepare(self, problem: Any) -> MicroBatches:
        """Split the batch of a `Convolution` of known sizes, since cuDNN counts in 32 bits."""
        [batch, *source], [_, *result] = problem.source, problem.result
        max_images = _MAX_ELEMENTS // max(math.prod(source), math.prod(result))
        if not max_images:
            raise EPFail(
                f"cuDNN cannot convolve an image of {source} into {result}: it is too large"
            )
        micro_batches = []
        for first in range(0, batch, max_images):
            count, start = min(max_images, batch - first), first * problem.dtype.itemsize
            micro_batch = problem._replace(source=(count, *source), result=(count, *result))
            micro_batches.append(
                (self._describe(micro_batch), start * math.prod(source), start * math.prod(result))
            )
        return micro_batches

    def convolve(
        self,
        micro_batches: MicroBatches,
        x: int,
        weights: int,
        y: int,
        reserve: Callable[[int], DeviceBlock],
    ) -> None:
        """`reserve` gives a workspace of at least some bytes."""
        for described, x_start, y_start in micro_batches:
            x_form, weight_form, window, y_form = described.all
            operands = (x_form, x + x_start, weight_form, weights, window)
            if described.choice is None:
                described.choice = self._choose(
                    described, (*operands, y_form, y + y_start), reserve
                )
            algorithm, size = described.choice
            one, zero = one_and_zero(described.problem.dtype)
            workspace = reserve(size).address
            CUDNN.call(
                "cudnnConvolutionForward",
                *(self._handle, one, *operands, algorithm, workspace, size, zero),
                *(y_form, y + y_start),
            )

    def _choose(
        self, described: Descriptors, operands: Sequence[int], reserve: Callable[[int], DeviceBlock]
    ) -> tuple[int, int]:
        sizes = self._affordable(described, reserve)
        ranked, count = (Ranked * _MAX_RANKED)(), c_int()
        asked = (_MAX_RANKED, ctypes.byref(count), ranked)
        search = self._options.cudnn_conv_algo_search
        if search == "HEURISTIC":
            CUDNN.call(
                "cudnnGetConvolutionForwardAlgorithm_v7", self._handle, *described.all, *asked
            )
        elif search == "EXHAUSTIVE" and len(sizes) > 1:
            size = max(sizes.values())
            with self._device.undisturbed:
                CUDNN.call(
                    "cudnnFindConvolutionForwardAlgorithmEx",
                    *(self._handle, *operands, *asked, reserve(size).address, size),
                )
        working = [each for each in ranked[: count.value] if not each.status and each.algo in sizes]
        # cuDNN also ranks other kinds of arithmetic, which the descriptor rules out.
        working.sort(key=lambda each: each.mathType != described.math_type)
        algorithm = working[0].algo if working else next(iter(sizes))
        return algorithm, sizes[algorithm]

    def _affordable(
        self, described: Descriptors, reserve: Callable[[int], DeviceBlock]
    ) -> dict[int, int]:
        """The algorithms that can run, each with the bytes of its workspace."""
        limit = _LARGE_WORKSPACE if self._options.cudnn_conv_use_max_workspace else _SMALL_WORKSPACE
        sizes, reason = {}, f"each needs a workspace of more than {limit:,} bytes"
        for algorithm in _ALGORITHMS:
            size = c_size_t()
            try:
                CUDNN.call(
                    "cudnnGetConvolutionForwardWorkspaceSize",
                    *(self._handle, *described.all, algorithm, ctypes.byref(size)),
                )
                if size.value <= limit:
                    reserve(size.value)
                    sizes[algorithm] = size.value
            except EPFail as error:
                reason = error.detail
        if not sizes:
            raise EPFail(f"no algorithm of cuDNN can run {described.problem}: {reason}")
        return sizes
