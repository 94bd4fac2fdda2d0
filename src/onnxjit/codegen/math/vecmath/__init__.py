"""Mathematical functions of float32 and float64 values, in any number of lanes.

They call no library, so one definition serves every target. Each states its error in units in the
last place (ULP), with or without fused multiply-add. Infinities, NaN and signed zeros are as in C.
"""

from onnxjit.codegen.math.vecmath.division import divide, remainder
from onnxjit.codegen.math.vecmath.exponentials import exp, exp_not_positive, expm1, log, log1p
from onnxjit.codegen.math.vecmath.powers import power
from onnxjit.codegen.math.vecmath.sigmoids import erf, gelu, gelu_tanh, sigmoid, tanh
from onnxjit.codegen.math.vecmath.trigonometry import atan, cos, sin

__all__ = [
    "atan",
    "cos",
    "divide",
    "erf",
    "exp",
    "exp_not_positive",
    "expm1",
    "gelu",
    "gelu_tanh",
    "log",
    "log1p",
    "power",
    "remainder",
    "sigmoid",
    "sin",
    "tanh",
]
