"""Fakes of cuBLAS and cuDNN: C functions with the parameters and rules of their manuals."""

import ctypes
import math
from ctypes import c_int as INT
from ctypes import c_int64 as LONG
from ctypes import c_void_p as POINTER
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tests.cuda.emulator.device import Refused

# By `cudaDataType`. cuDNN numbers the first two alike.
TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
# The types of the operands and of the result that `cublasGemmEx` allows, by `cublasComputeType_t`.
_COMPUTE_TYPES = {68: [(0, 0), (2, 0), (14, 0)], 70: [(1, 1)], 77: [(0, 0)]}
_FAST_TF32, _FMA_MATH = 77, 3
_IMPLICIT_GEMM, _PRECOMPUTED, _GEMM, _WINOGRAD = 0, 1, 2, 6
_FAILED, _NOT_SUPPORTED = 1, 3000
_STATUS_NAMES = {_FAILED: b"STATUS_EXECUTION_FAILED", _NOT_SUPPORTED: b"STATUS_NOT_SUPPORTED"}


class _Performance(ctypes.Structure):
    _fields_ = (
        ("algo", INT),
        ("status", INT),
        ("time", ctypes.c_float),
        ("memory", ctypes.c_size_t),
        ("determinism", INT),
        ("math", INT),
        ("reserved", INT * 3),
    )


def _to_tf32(x):
    return (x.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32)


def _put(address, value, kind=POINTER):
    kind.from_address(address).value = value


def _ints(address, count):
    return list((INT * count).from_address(address))


def _check_factors(alpha, beta, kind):
    scalar = ctypes.c_double if kind == 1 else ctypes.c_float
    assert [scalar.from_address(each).value for each in (alpha, beta)] == [1, 0]


class _Library:
    """A method's annotations are its C prototype."""

    def __init__(self, driver):
        self.driver, self.exports = driver, SimpleNamespace()
        for name in dir(self):
            if name.startswith(("cublas", "cudnn")):
                setattr(self.exports, name, self._export(name, getattr(self, name)))
        describe = ctypes.CFUNCTYPE(POINTER, INT)(
            lambda status: ctypes.cast(_STATUS_NAMES[status], POINTER).value
        )
        self.exports.cublasGetStatusName = self.exports.cudnnGetErrorString = describe
        library = type(self).__name__.lower()
        version = ctypes.CFUNCTYPE(ctypes.c_size_t)(lambda: driver.library_versions[library])
        setattr(self.exports, f"{library}GetCudartVersion", version)

    def _export(self, name, method):
        def call(*arguments):
            with self.driver.lock:
                self.driver.calls[name] += 1
                try:
                    self.driver.admit(name, "Gemm" in name or name == "cudnnConvolutionForward")
                    return method(*arguments) or 0
                except Refused:
                    return _FAILED
                except Exception as error:
                    self.driver.mistakes.append(error)
                    return _FAILED

        # The caller sets its own prototype on this, as it would on a symbol of the real library.
        callback = ctypes.CFUNCTYPE(INT, *method.__annotations__.values())(call)
        return ctypes.cast(callback, ctypes.CFUNCTYPE(INT))

    def _create(self, handle: POINTER):
        _put(handle, self.driver.create(SimpleNamespace()))

    def _destroy(self, handle: POINTER):
        del self.driver.objects[handle]

    def _set_stream(self, handle: POINTER, stream: POINTER):
        vars(self.driver.objects[handle]).update(stream=stream, workspace=None)

    def _array(self, address, kind, shape, strides):
        dtype = np.dtype(TYPES[kind])
        assert not address % dtype.itemsize and min(strides) >= 0
        span = (sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) + 1) * dtype.itemsize
        assert self.driver.bytes_at(address, span, valid=True).all(), "outside the buffer"
        elements = self.driver.bytes_at(address, span).view(f"u{dtype.itemsize}")
        return as_strided(elements, shape, [s * dtype.itemsize for s in strides]).view(dtype)


class Cublas(_Library):
    cublasCreate_v2, cublasDestroy_v2 = _Library._create, _Library._destroy
    cublasSetStream_v2 = _Library._set_stream

    def cublasSetWorkspace_v2(self, handle: POINTER, workspace: POINTER, size: LONG):
        assert not workspace % 256 and size >= 16 << 10
        self.driver.objects[handle].workspace = workspace, size

    # fmt: off
    def cublasGemmEx_64(
        self, handle: POINTER, transa: INT, transb: INT, m: LONG, n: LONG, k: LONG, alpha: POINTER,
        a: POINTER, a_type: INT, lda: LONG, b: POINTER, b_type: INT, ldb: LONG, beta: POINTER,
        c: POINTER, c_type: INT, ldc: LONG, compute: INT, algorithm: INT,
    ):
        self.cublasGemmStridedBatchedEx_64(
            handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta,
            c, c_type, ldc, 0, 1, compute, algorithm,
        )

    def cublasGemmStridedBatchedEx_64(
        self, handle: POINTER, transa: INT, transb: INT, m: LONG, n: LONG, k: LONG, alpha: POINTER,
        a: POINTER, a_type: INT, lda: LONG, a_stride: LONG,
        b: POINTER, b_type: INT, ldb: LONG, b_stride: LONG, beta: POINTER,
        c: POINTER, c_type: INT, ldc: LONG, c_stride: LONG,
        count: LONG, compute: INT, algorithm: INT,
    ):
        # fmt: on
        """C = op(A) @ op(B), with op(A) of m by k. All are column-major."""
        state = self.driver.objects[handle]
        assert min(m, n, k, count) > 0 and {transa, transb} <= {0, 1} and algorithm == -1
        assert lda >= (k if transa else m) and ldb >= (n if transb else k) and ldc >= m
        assert a_type == b_type and (a_type, c_type) in _COMPUTE_TYPES[compute]
        assert count == 1 or c_stride >= ldc * n
        _check_factors(alpha, beta, c_type)
        workspace = state.workspace

        def run():
            self.driver.bytes_at(*workspace)
            left = self._array(a, a_type, (count, m, k), (a_stride, *[(1, lda), (lda, 1)][transa]))
            right = self._array(b, b_type, (count, k, n), (b_stride, *[(1, ldb), (ldb, 1)][transb]))
            if compute == _FAST_TF32:
                left, right = _to_tf32(left), _to_tf32(right)
            with np.errstate(all="ignore"):
                product = left.astype(np.float64) @ right.astype(np.float64)
                self._array(c, c_type, (count, m, n), (c_stride, 1, ldc))[...] = product

        self.driver.put(state.stream, run)


class Cudnn(_Library):
    cudnnCreate = cudnnCreateTensorDescriptor = _Library._create
    cudnnCreateFilterDescriptor = cudnnCreateConvolutionDescriptor = _Library._create
    cudnnDestroy = cudnnDestroyTensorDescriptor = _Library._destroy
    cudnnDestroyFilterDescriptor = cudnnDestroyConvolutionDescriptor = _Library._destroy
    cudnnSetStream = _Library._set_stream

    def cudnnSetTensorNdDescriptorEx(
        self, tensor: POINTER, layout: INT, kind: INT, rank: INT, sizes: POINTER
    ):
        """The sizes come as N, C, then the others, in both layouts."""
        shape = _ints(sizes, rank)
        assert rank in (4, 5) and min(shape) > 0 and math.prod(shape) < 1 << 31
        assert kind in (0, 1) and (layout == 0 or (layout, rank) == (1, 4))
        order = [0, *range(2, rank), 1] if layout else [*range(rank)]
        strides = [
            math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(rank)
        ]
        vars(self.driver.objects[tensor]).update(kind=kind, shape=shape, strides=strides)

    def cudnnSetFilterNdDescriptor(
        self, weights: POINTER, kind: INT, layout: INT, rank: INT, sizes: POINTER
    ):
        self.cudnnSetTensorNdDescriptorEx(weights, layout, kind, rank, sizes)

    # fmt: off
    def cudnnSetConvolutionNdDescriptor(
        self, window: POINTER, rank: INT, pads: POINTER, strides: POINTER, dilations: POINTER,
        mode: INT, kind: INT,
    ):
        # fmt: on
        pads, strides, dilations = (_ints(each, rank) for each in (pads, strides, dilations))
        assert min(pads) >= 0 and min(strides + dilations) > 0 and mode == 1
        fields = {"pads": pads, "strides": strides, "dilations": dilations, "kind": kind}
        vars(self.driver.objects[window]).update(fields, groups=1, math=0)

    def cudnnSetConvolutionGroupCount(self, window: POINTER, groups: INT):
        self.driver.objects[window].groups = groups

    def cudnnSetConvolutionMathType(self, window: POINTER, math_type: INT):
        assert 0 <= math_type <= _FMA_MATH
        self.driver.objects[window].math = math_type

    def _workspaces(self, *descriptors):
        """The bytes that each supported algorithm needs, the fastest first."""
        x, weights, window, y = (self.driver.objects[each] for each in descriptors)
        assert x.kind == weights.kind == window.kind == y.kind
        assert x.shape[1] == weights.shape[1] * window.groups and not y.shape[1] % window.groups
        geometry = x.shape[2:], weights.shape[2:], window.pads, window.strides, window.dilations
        positions = [
            1 + (size + 2 * pad - ((taps - 1) * dilation + 1)) // stride
            for size, taps, pad, stride, dilation in zip(*geometry, strict=True)
        ]
        assert y.shape == [x.shape[0], weights.shape[0], *positions]
        sizes = {_WINOGRAD: 0, _GEMM: 4 * math.prod(y.shape), _PRECOMPUTED: 1000, _IMPLICIT_GEMM: 0}
        return sizes if len(positions) == 2 else {_IMPLICIT_GEMM: 0}

    # fmt: off
    def cudnnGetConvolutionForwardWorkspaceSize(
        self, handle: POINTER, x: POINTER, weights: POINTER, window: POINTER, y: POINTER,
        algorithm: INT, size: POINTER,
    ):
        sizes = self._workspaces(x, weights, window, y)
        if algorithm not in sizes:
            return _NOT_SUPPORTED
        return _put(size, sizes[algorithm], ctypes.c_size_t)

    def cudnnGetConvolutionForwardAlgorithm_v7(
        self, handle: POINTER, x: POINTER, weights: POINTER, window: POINTER, y: POINTER,
        most: INT, count: POINTER, results: POINTER,
    ):
        sizes, math_type = self._workspaces(x, weights, window, y), self.driver.objects[window].math
        entries = (_Performance * most).from_address(results)
        for entry, algorithm in zip(entries, sizes, strict=False):
            entry.algo, entry.memory, entry.math = algorithm, sizes[algorithm], math_type
        _put(count, min(most, len(sizes)), INT)

    def cudnnFindConvolutionForwardAlgorithmEx(
        self, handle: POINTER, x: POINTER, x_data: POINTER, weights: POINTER, weight_data: POINTER,
        window: POINTER, y: POINTER, y_data: POINTER, most: INT, count: POINTER, results: POINTER,
        workspace: POINTER, size: LONG,
    ):
        for address, needed in ((x_data, 1), (weight_data, 1), (y_data, 1), (workspace, size)):
            self.driver.bytes_at(address, needed)
        self.cudnnGetConvolutionForwardAlgorithm_v7(
            handle, x, weights, window, y, most, count, results
        )

    def cudnnConvolutionForward(
        self, handle: POINTER, alpha: POINTER, x: POINTER, x_data: POINTER, weights: POINTER,
        weight_data: POINTER, window: POINTER, algorithm: INT, workspace: POINTER, size: LONG,
        beta: POINTER, y: POINTER, y_data: POINTER,
    ):
        # fmt: on
        assert size >= self._workspaces(x, weights, window, y)[algorithm]
        assert algorithm != _WINOGRAD, "it would spread NaN"
        *forms, window = (self.driver.objects[each] for each in (x, weights, y, window))
        _check_factors(alpha, beta, window.kind)

        def run():
            self.driver.bytes_at(workspace, size)[:] = 0xFF
            pairs = zip((x_data, weight_data, y_data), forms, strict=True)
            source, taps, result = (self._array(a, f.kind, f.shape, f.strides) for a, f in pairs)
            if window.kind == 0 and window.math != _FMA_MATH:
                source, taps = _to_tf32(source), _to_tf32(taps)
            with np.errstate(all="ignore"):
                result[...] = _correlate(source.astype(np.float64), taps.astype(np.float64), window)

        self.driver.put(self.driver.objects[handle].stream, run)


def _correlate(x, weights, window):
    rank, groups = x.ndim - 2, window.groups
    x = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in window.pads)])
    spans = [
        (n - 1) * step + 1 for n, step in zip(weights.shape[2:], window.dilations, strict=True)
    ]
    patches = sliding_window_view(x, spans, axis=tuple(range(2, x.ndim)))
    patches = patches[:, :, *(slice(None, None, n) for n in (*window.strides, *window.dilations))]
    axes = [1, *range(2 + rank, 2 + 2 * rank)], [*range(1, 2 + rank)]
    pairs = zip(np.split(patches, groups, 1), np.split(weights, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(*pair, axes) for pair in pairs], -1), -1, 1)
