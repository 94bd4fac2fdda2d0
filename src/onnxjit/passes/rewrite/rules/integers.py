"""Rules that use the bounds of integers: an index made by a mask or a remainder needs no check."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import BOOL, INT32, UINT32
from onnxjit.ir import Tensor
from onnxjit.ir.analysis.intervals import interval_of
from onnxjit.ir.primitives import elementwise
from onnxjit.ir.primitives.views import uniform_value
from onnxjit.passes.rewrite.engine import Outcome, rule


@rule(elementwise.LESS, elementwise.LESS_EQUAL)
def decide_comparison(tensor: Tensor) -> Outcome:
    if not tensor.inputs[0].dtype.is_integer:
        return None
    left, right = map(interval_of, tensor.inputs)
    is_strict = tensor.op is elementwise.LESS
    if left.high + is_strict <= right.low:
        return ir.constant(True, BOOL)
    return ir.constant(False, BOOL) if left.low + is_strict > right.high else None


@rule(elementwise.REQUIRE)
def drop_check_that_holds(tensor: Tensor) -> Outcome:
    x, holds = tensor.inputs
    return x if uniform_value(holds) else None


@rule(elementwise.DIVIDE, elementwise.REMAINDER)
def divide_in_32_bits(tensor: Tensor) -> Outcome:
    if not tensor.dtype.is_integer or tensor.dtype.bits < 64:
        return None
    dividend, divisor = map(interval_of, tensor.inputs)
    for dtype in (UINT32, INT32):
        # The lowest int32 over -1 would wrap.
        if divisor.low >= 0 and dividend.fits(dtype) and divisor.fits(dtype):
            operands = (x.cast(dtype) for x in tensor.inputs)
            return elementwise.apply(tensor.op, *operands).cast(tensor.dtype)
    return None
