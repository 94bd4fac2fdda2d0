"""GEMMs through cuBLAS."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

from onnxjit.backends.cuda.device.memory import ALIGNMENT, MemoryPool
from onnxjit.backends.cuda.libraries.loading import Library
from onnxjit.backends.cuda.options import Options
from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from onnxjit.ir.dims import Dim

_HEAD = [c_void_p, c_int, c_int, c_int64, c_int64, c_int64, c_void_p]
_MATRIX = [c_void_p, c_int, c_int64]
_BATCH = [*_MATRIX, c_int64]
CUBLAS = Library(
    "cublas",
    "cublasGetStatusName",
    {
        "cublasCreate_v2": [c_void_p],
        "cublasDestroy_v2": [c_void_p],
        "cublasSetStream_v2": [c_void_p, c_void_p],
        "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
        "cublasGemmEx_64": [*_HEAD, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
        "cublasGemmStridedBatchedEx_64": [
            *(*_HEAD, *_BATCH, *_BATCH, c_void_p, *_BATCH),
            *(c_int64, c_int, c_int),
        ],
    },
)
_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_GEMM_DEFAULT = -1
_MIN_WORKSPACE, _WORKSPACE, _HOPPER_WORKSPACE = 16 << 10, 4 << 20, 32 << 20


class Matrices(NamedTuple):
    """Row-major, or column-major if `is_transposed`. Distances count elements."""

    is_transposed: bool
    pitch: Dim  # From one row, or column, to the next.
    stride: Dim  # From one matrix to the next.


class GemmProblem(NamedTuple):
    """`batch` products of M x K by K x N.

    The result is dense and row-major, and float32 if the operands are narrower.
    """

    dtype: DType
    batch: Dim
    m: Dim
    n: Dim
    k: Dim
    left: Matrices
    right: Matrices


def one_and_zero(dtype: DType) -> list[object]:
    """Alpha and beta, for `result = alpha * product + beta * result`."""
    scalar = ctypes.c_double if dtype is FLOAT64 else ctypes.c_float
    return [ctypes.byref(scalar(value)) for value in (1, 0)]


class Cublas:
    def __init__(self, stream: int, pool: MemoryPool, options: Options) -> None:
        self._uses_tf32 = options.use_tf32
        wanted = _HOPPER_WORKSPACE if pool.device.capability >= (9, 0) else _WORKSPACE
        affordable = max(_MIN_WORKSPACE, pool.limit // 16 // ALIGNMENT * ALIGNMENT)
        # With its own workspace, cuBLAS allocates nothing inside a graph.
        self._workspace = pool.allocate(min(wanted, affordable))
        self._handle = CUBLAS.create("cublasCreate_v2")
        pool.device.when_dropped(self, CUBLAS.call, "cublasDestroy_v2", self._handle)
        # In this order, since setting the stream resets the workspace.
        CUBLAS.call("cublasSetStream_v2", self._handle, stream)
        CUBLAS.call(
            "cublasSetWorkspace_v2", self._handle, self._workspace.address, self._workspace.size
        )

    def multiply(self, problem: GemmProblem, left: int, right: int, result: int) -> None:
        """cuBLAS is column-major, so it gets the transpose: `right.T @ left.T`."""
        dtype, count, m, n, k, *_ = problem
        one, zero = one_and_zero(dtype)
        compute = _COMPUTE_64F if dtype is FLOAT64 else _COMPUTE_32F
        if dtype is FLOAT32 and self._uses_tf32:
            compute = _COMPUTE_32F_FAST_TF32
        is_batch = count != 1

        def operand(address: int, dtype: DType, layout: Matrices) -> list[Dim]:
            return [address, _TYPES[dtype], layout.pitch, *[layout.stride] * is_batch]

        CUBLAS.call(
            "cublasGemmStridedBatchedEx_64" if is_batch else "cublasGemmEx_64",
            self._handle,
            *(problem.right.is_transposed, problem.left.is_transposed, n, m, k, one),
            *operand(right, dtype, problem.right),
            *operand(left, dtype, problem.left),
            zero,
            *operand(
                result,
                FLOAT64 if dtype is FLOAT64 else FLOAT32,
                Matrices(False, n, m * n),
            ),
            *[count] * is_batch,
            compute,
            _GEMM_DEFAULT,
        )
