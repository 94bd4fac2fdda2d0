"""Recognises GELU, however an exporter has arranged its products and sums."""

from __future__ import annotations

import math
from collections import defaultdict

from onnxjit.ir import Tensor
from onnxjit.ir.primitives import elementwise
from onnxjit.ir.primitives.views import uniform_value
from onnxjit.ir.tensor import Primitive
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

# Coefficients by the powers of the variables.
Polynomial = dict[tuple[int, ...], float]

_MAX_LEVELS = 6
_ARITHMETIC = (elementwise.ADD, elementwise.MULTIPLY, elementwise.DIVIDE)
_SLOPE = math.sqrt(2 / math.pi)
# For each curve f: the primitive that is x * (1 + f(p(x))) / 2, and that p.
_FORMS: dict[Primitive, tuple[Primitive, Polynomial]] = {
    elementwise.ERF: (elementwise.GELU, {(1,): math.sqrt(0.5)}),
    elementwise.TANH: (elementwise.GELU_TANH, {(1,): _SLOPE, (3,): 0.044715 * _SLOPE}),
}


@rule(elementwise.MULTIPLY, elementwise.DIVIDE)
def recognize_gelu(tensor: Tensor, *, bits: int | None = None) -> Outcome:
    """Constants may differ only by their rounding: to `bits` of mantissa, or to the tensor's."""
    if not tensor.dtype.is_float:
        return None
    tight = 3e-7 if tensor.dtype.bits == 32 else 1e-15
    # A half is exact in every type. A coefficient of the argument may join two rounded constants.
    tolerance = 2.0**-bits if bits else tight
    nearby = _operands_within(tensor, 3)
    for curve in (each for each in nearby if each.op in _FORMS):
        for x in nearby:
            if _matches(_polynomial(tensor, (x, curve)), {(1, 0): 0.5, (1, 1): 0.5}, tight):
                primitive, argument = _FORMS[curve.op]
                if not _matches(_polynomial(curve.inputs[0], (x,)), argument, tolerance):
                    return Declined(f"the argument of {curve.op} is not GELU's")
                return elementwise.apply(primitive, x)
    return None


def _operands_within(tensor: Tensor, levels: int) -> list[Tensor]:
    if levels == 0 or tensor.op not in _ARITHMETIC:
        return []
    return [*tensor.inputs, *(y for x in tensor.inputs for y in _operands_within(x, levels - 1))]


def _polynomial(
    tensor: Tensor, variables: tuple[Tensor, ...], levels: int = _MAX_LEVELS
) -> Polynomial | None:
    if tensor in variables:
        return {tuple(int(tensor is x) for x in variables): 1.0}
    one = (0,) * len(variables)
    if (value := uniform_value(tensor)) is not None:
        return {one: float(value)}
    if levels == 0 or tensor.op not in _ARITHMETIC:
        return None
    left, right = (_polynomial(x, variables, levels - 1) for x in tensor.inputs)
    if left is None or right is None:
        return None
    if tensor.op is elementwise.ADD:
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if tensor.op is elementwise.DIVIDE:
        if list(right) != [one] or not right[one]:
            return None
        right = {one: 1 / right[one]}
    product: Polynomial = defaultdict(float)
    for first, a in left.items():
        for second, b in right.items():
            product[tuple(map(sum, zip(first, second, strict=True)))] += a * b
    return product


def _matches(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted)
