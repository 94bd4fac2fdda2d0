"""Rewrites that suit every device."""

from onnxjit.passes.rewrite.engine import RuleSet
from onnxjit.passes.rewrite.rules import (
    activations,
    attention,
    half_attention,
    half_patterns,
    integers,
    logarithms,
    norms,
    quantized,
    simplify,
)

GENERAL_RULES = RuleSet(
    # Integer matmuls come first, since attention would take their operands as floats.
    quantized.multiply_quantized,
    quantized.convolve_quantized,
    # Layers that an exporter has spelled out, before simplification changes their form.
    half_attention.skip_rounding_within_attention,
    half_patterns.recognize_between_roundings,
    attention.recognize_attention,
    activations.recognize_gelu,
    norms.recognize_normalization,
    norms.recognize_softmax,
    logarithms.keep_small_terms_of_log_sum_exp,
    logarithms.recognize_log_softmax,
    # Cheaper forms of single operations.
    quantized.keep_weights_packed,
    integers.decide_comparison,
    integers.drop_check_that_holds,
    integers.divide_in_32_bits,
    simplify.drop_unit_factor,
    simplify.select_by_constant,
    simplify.compute_before_broadcast,
    simplify.pad_in_convolution,
    simplify.fold_uniform_constant,
)
