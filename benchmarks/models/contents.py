"""What the benchmark needs to know of a model's file."""

import math
import re
from dataclasses import dataclass

import onnx

_QUANTISED = re.compile("MatMulNBits|Integer|QuantizeLinear|QLinear")
_GEMM_OPERATORS = re.compile("MatMul|Gemm|Conv")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


@dataclass(frozen=True)
class Contents:
    has_few_bits: bool  # Whether it rounds to 16 bits or fewer, so that runtimes may differ widely.
    weight_bytes: int  # Of its GEMMs and convolutions, which every call reads whole.


def read_contents(path):
    graph = onnx.load(path, load_external_data=False).graph
    sizes = {
        x.name: math.prod(x.dims) * onnx.helper.tensor_dtype_to_np_dtype(x.data_type).itemsize
        for x in graph.initializer
    }
    weight_bytes = 0
    for node in graph.node:
        if node.op_type in ("Transpose", "DequantizeLinear") and node.input[0] in sizes:
            sizes[node.output[0]] = sizes[node.input[0]]
        elif _GEMM_OPERATORS.search(node.op_type):
            weight_bytes += sum(sizes.get(name, 0) for name in node.input)
    is_quantised = any(_QUANTISED.search(node.op_type) for node in graph.node)
    has_halves = any(x.data_type in _HALVES for x in graph.initializer)
    return Contents(is_quantised or has_halves, weight_bytes)
