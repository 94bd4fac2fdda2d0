"""What the specification leaves open, and the operators on which onnx.reference departs from it."""

import math

import ml_dtypes
import numpy as np
import scipy.special
from onnx import helper


class Undefined(Exception):
    """A node is not valid, or the specification does not give its result."""


def is_float(dtype):
    return "float" in dtype.name


# Nothing says where these put a NaN.
_ORDERING = {"ArgMax", "ArgMin", "GlobalMaxPool", "Hardmax", "MaxPool", "TopK", "Unique"}
_SHIFTED = {"Softmax", "LogSoftmax", "ReduceLogSumExp"}


def _refuse(condition, reason):
    if np.any(condition):
        raise Undefined(reason)


def check(op_type, inputs, attributes, *, is_sum):
    """Raise `Undefined` if two right implementations could differ by more than rounding."""
    x = inputs[0]
    floats = [
        each.astype(np.float64) for each in inputs if each is not None and is_float(each.dtype)
    ]
    if op_type in _ORDERING:
        _refuse(floats and np.isnan(floats[0]), "NaN has no place in an order")
    if op_type == "ScatterElements" and attributes.get("reduction") in (b"max", b"min"):
        # The reference keeps or drops it by the order of the updates.
        _refuse([np.isnan(each).any() for each in floats], "NaN has no place in an order")
    if is_sum and floats and op_type not in _SHIFTED:
        info = ml_dtypes.finfo(np.float64 if x.dtype == np.float64 else np.float32)
        for sizes in map(np.abs, floats):
            _refuse(np.isfinite(sizes) & (sizes > info.max ** (1 / 3)), "a sum may overflow")
            _refuse((sizes > 0) & (sizes < info.tiny ** (1 / 2)), "a square may underflow")
        if op_type == "ReduceProd":
            sizes = np.abs(floats[0])
            span = np.abs(np.log2(sizes[np.isfinite(sizes) & (sizes > 0)])).sum()
            _refuse(span > info.maxexp - 4, "a partial product may overflow")
    if op_type in ("Div", "Mod") and not floats:
        _refuse(inputs[1] == 0, "division by zero")
        _refuse((x == np.iinfo(x.dtype).min).any() and inputs[1] == -1, "the quotient overflows")
    if op_type == "Cast" and floats:
        target = helper.tensor_dtype_to_np_dtype(attributes["to"])
        if target.kind in "iu":
            info = np.iinfo(target)
            _refuse(~((floats[0] >= info.min) & (floats[0] < info.max)), "out of range")
    if op_type in ("QuantizeLinear", "DynamicQuantizeLinear"):
        _refuse(~(np.abs(floats[0]) < 1e6), "out of range")
    if op_type == "DynamicQuantizeLinear":
        _refuse(not (np.abs(x) > 1e-20).any(), "the scale is zero")


OPERATORS = {}


def _operator(name):
    return lambda function: OPERATORS.setdefault(name, function)


@_operator("MatMul")
def _matmul(a, b):
    """BLAS may skip a factor of zero, and with it a NaN."""
    if np.isfinite(a).all() and np.isfinite(b).all():
        return a @ b
    rows, columns = "i"[: a.ndim - 1], "j"[: b.ndim - 1]
    return np.einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


@_operator("Gemm")
def _gemm(a, b, c=None, *, transA=0, transB=0, alpha=1.0, beta=1.0):
    y = alpha * _matmul(a.T if transA else a, b.T if transB else b)
    return y if c is None or beta == 0 else y + beta * c


@_operator("Einsum")
def _einsum(*operands, equation):
    is_finite = all(np.isfinite(x).all() for x in operands)
    y = np.einsum(equation.decode(), *operands, optimize=is_finite)
    return np.asarray(y).astype(operands[0].dtype)


@_operator("Erf")
def _erf(x):
    """The reference rounds to float32."""
    return scipy.special.erf(x)


@_operator("Softplus")
def _softplus(x):
    """The reference overflows in exp(x), and loses a small exp(x) beside the 1."""
    return np.logaddexp(0, x)


@_operator("Mish")
def _mish(x):
    return x * np.tanh(_softplus(x))


@_operator("Gelu")
def _gelu(x, approximate=b"none"):
    """The function body holds its constants in float32."""
    if approximate == b"tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


@_operator("LogSoftmax")
def _log_softmax(x, axis=-1):
    """The reference takes the logarithm of a softmax that has underflowed."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _windows(x, fill, kernel_shape, strides, pads, dilations=None, ceil_mode=0, beyond=None):
    """[batch, channels, *places, *taps]. Past the padding, a window holds `beyond`."""
    rank = len(kernel_shape)
    dilations = dilations or [1] * rank
    spans = [(k - 1) * d + 1 for k, d in zip(kernel_shape, dilations, strict=True)]
    counts, extra = [], []
    for axis, (size, span, stride) in enumerate(zip(x.shape[2:], spans, strides, strict=True)):
        room = size + pads[axis] + pads[rank + axis] - span
        _refuse(room < 0, "the window does not fit")
        count = (-(-room // stride) if ceil_mode else room // stride) + 1
        counts.append(count - bool(ceil_mode and (count - 1) * stride >= size + pads[axis]))
        extra.append((0, max(0, (counts[-1] - 1) * stride - room)))
    x = np.pad(
        x, [(0, 0)] * 2 + list(zip(pads[:rank], pads[rank:], strict=True)), constant_values=fill
    )
    x = np.pad(x, [(0, 0)] * 2 + extra, constant_values=fill if beyond is None else beyond)
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, 2 + rank))
    places = [slice(0, n * s, s) for n, s in zip(counts, strides, strict=True)]
    return windows[(..., *places, *(slice(None, None, d) for d in dilations))]


def _taps(window):
    return tuple(range(-len(window["kernel_shape"]), 0))


def _with_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _placing(weights, strides=None, pads=None, dilations=None, kernel_shape=None):
    rank = weights.ndim - 2
    return {
        "kernel_shape": weights.shape[2:],
        "strides": strides or [1] * rank,
        "pads": pads or [0] * 2 * rank,
        "dilations": dilations or [1] * rank,
    }


@_operator("Conv")
def _convolve(x, weights, bias=None, *, group=1, **window):
    """Several times quicker than the reference's."""
    rank, batch = x.ndim - 2, len(x)
    windows = _windows(x, 0, **_placing(weights, **window))
    places, depth = windows.shape[2 : 2 + rank], math.prod(weights.shape[1:])
    columns = np.moveaxis(windows, range(-rank, 0), range(2, 2 + rank))
    columns = columns.reshape(batch, group, depth, math.prod(places))
    y = _matmul(weights.reshape(group, len(weights) // group, depth), columns)
    return _with_bias(y.reshape(batch, len(weights), *places), bias)


@_operator("ConvTranspose")
def _convolve_transposed(x, weights, bias=None, *, group=1, output_padding=None, **window):
    """The reference loops in Python, and mixes up the weights and biases of groups."""
    kernel, strides, pads, dilations = _placing(weights, **window).values()
    (batch, channels, *sides), rank = x.shape, len(kernel)
    spans = (np.array(sides) - 1) * strides + 1
    reach = spans + (np.array(kernel) - 1) * dilations + (output_padding or 0)
    y = np.zeros((batch, group * weights.shape[1], *reach))
    x = x.reshape(batch, group, channels // group, math.prod(sides))
    for tap in np.ndindex(kernel):
        matrices = weights[(..., *tap)].reshape(group, channels // group, -1).swapaxes(1, 2)
        starts = np.array(tap) * dilations
        places = map(slice, starts, starts + spans, strides)
        y[(..., *places)] += _matmul(matrices, x).reshape(*y.shape[:2], *sides)
    _refuse(reach - pads[:rank] - pads[rank:] < 1, "the padding leaves nothing")
    return _with_bias(y[(..., *map(slice, pads[:rank], reach - pads[rank:]))], bias)


@_operator("MaxPool")
def _max_pool(x, **window):
    """The reference's pools take padding for data, or drop NaN, and loop in Python."""
    _refuse(~_windows(np.ones(x.shape, bool), False, **window).any(_taps(window)), "only padding")
    return _windows(x.astype(np.float64), -np.inf, **window).max(_taps(window)).astype(x.dtype)


@_operator("AveragePool")
def _average_pool(x, count_include_pad=0, **window):
    counts = _windows(np.ones(x.shape), count_include_pad, beyond=0, **window).sum(_taps(window))
    _refuse(counts == 0, "only padding")
    if count_include_pad and max(window.get("dilations", [1])) > 1:
        # The standard's examples count these taps, and ONNX Runtime does not.
        _refuse(counts < math.prod(window["kernel_shape"]), "a window hangs over the padding")
    return _windows(x, 0, **window).sum(_taps(window)) / counts


@_operator("LpPool")
def _lp_pool(x, p=2, **window):
    return (np.abs(_windows(x, 0, **window)) ** p).sum(_taps(window)) ** (1 / p)


@_operator("HardSwish")
def _hard_swish(x):
    """The function body holds 1/6 in float32."""
    return x * np.clip(x / 6 + 0.5, 0, 1)


@_operator("BatchNormalization")
def _batch_normalization(x, *statistics, epsilon=9.999999747378752e-06):
    """Before opset 14, the reference mixes in the batch's own statistics."""
    scale, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in statistics)
    return (x - mean) / np.sqrt(variance + epsilon) * scale + bias


@_operator("Pow")
def _power(x, exponent):
    """NumPy takes a square root for an exponent of 0.5, which makes NaN of minus infinity."""
    return np.where((exponent == 0.5) & np.isinf(x), np.inf, np.power(x, exponent))
