"""The tensor language that operators are written in."""

from onnxjit.ir.analysis import shape_values
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.primitives import casts, elementwise, linalg, reductions, views
from onnxjit.ir.primitives.elementwise import (
    Check,
    atan,
    ceil,
    check_index,
    clip,
    cos,
    equal,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    gelu_tanh,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    power,
    remainder,
    require,
    round_even,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from onnxjit.ir.primitives.leaves import arange, as_tensor, constant, from_index, full
from onnxjit.ir.primitives.linalg import convolution
from onnxjit.ir.primitives.loops import Iteration, loop
from onnxjit.ir.primitives.reductions import normalize, softmax
from onnxjit.ir.primitives.scans import scan
from onnxjit.ir.primitives.scatters import scatter
from onnxjit.ir.primitives.sorting import arg_reduce, top_k
from onnxjit.ir.primitives.views import (
    broadcast_shapes,
    concat,
    from_dims,
    pad,
    reindex,
    stack,
    take,
    windows,
)
from onnxjit.ir.tensor import Operand, Operations, Tensor, bind_operations

bind_operations(
    Operations(
        apply_named=elementwise.apply_named,
        bitcast=casts.bitcast,
        broadcast=views.broadcast,
        cast=casts.cast,
        matmul=linalg.matmul,
        permute=views.permute,
        read_array=shape_values.read_array,
        read_dims=shape_values.read_dims,
        reduce=reductions.reduce,
        reshape=views.reshape,
        slice_axis=views.slice_axis,
    )
)

__all__ = [
    "Check",
    "Dim",
    "Iteration",
    "Operand",
    "Shape",
    "Tensor",
    "arange",
    "arg_reduce",
    "as_tensor",
    "atan",
    "broadcast_shapes",
    "ceil",
    "check_index",
    "clip",
    "concat",
    "constant",
    "convolution",
    "cos",
    "equal",
    "erf",
    "exp",
    "expm1",
    "floor",
    "from_dims",
    "from_index",
    "full",
    "gelu",
    "gelu_tanh",
    "is_nan",
    "log",
    "log1p",
    "loop",
    "maximum",
    "minimum",
    "normalize",
    "pad",
    "power",
    "reindex",
    "remainder",
    "require",
    "round_even",
    "scan",
    "scatter",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "stack",
    "take",
    "tanh",
    "top_k",
    "where",
    "windows",
]
