"""Operators with int8 weights and float results, as dynamic quantization makes them."""

from __future__ import annotations

from onnxjit.base.dtypes import FLOAT32
from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.ops.contrib.common import contrib, floating, plus, shaped
from onnxjit.frontend.ops.nn.recurrent import LSTM, Projection
from onnxjit.frontend.ops.quantization import linear
from onnxjit.ir import Tensor


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    accumulators = linear.matmul_integer(a, b, a_zero, b_zero).cast(FLOAT32)
    return plus(accumulators * linear.matmul_scale(a, a_scale, b, b_scale), bias)


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a_quantized, a_scale, a_zero = linear.dynamic_quantize_linear(floating(a))
    return matmul_integer_to_float(a_quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


def _projection(weights: Tensor, scale: Tensor | None, zero: Tensor | None) -> Projection:
    if scale is None or zero is None:
        raise InvalidGraph("W and R each need a scale and a zero point")
    return lambda rows, direction: dynamic_quantize_matmul(
        rows, *(x.at(0, direction) for x in (weights, scale, zero))
    )


@contrib("DynamicQuantizeLSTM")
class DynamicQuantizeLSTM(LSTM):
    def __call__(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        w_scale: Tensor | None = None,
        w_zero: Tensor | None = None,
        r_scale: Tensor | None = None,
        r_zero: Tensor | None = None,
    ) -> list[Tensor]:
        # These weights are stored transposed.
        w, r = (shaped("W or R", each, None, None, None).transposed for each in (w, r))
        w, r = self.check_weights(x, w, r)
        from_input = _projection(w.transposed, w_scale, w_zero)
        from_state = _projection(r.transposed, r_scale, r_zero)
        initial = [initial_h, initial_c]
        return self.run(x, from_input, from_state, r.shape[2], b, lengths, initial, peepholes)
