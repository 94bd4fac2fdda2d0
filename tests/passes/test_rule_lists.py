"""Rules take their priority from lists, so one that no list holds would silently never run."""

import importlib
import pkgutil
import re
from collections import Counter

import onnxjit
from onnxjit.backends.cpu.lowering import CPU_RULES
from onnxjit.backends.cuda.kernels.gemm import take_columns_of_joint_product
from onnxjit.backends.cuda.lowering import CUDA_RULES
from onnxjit.passes.rewrite.engine import Rule
from onnxjit.passes.rewrite.rules import GENERAL_RULES


def test_every_rule_is_listed_once():
    listed = [*GENERAL_RULES.rules, *CPU_RULES.rules, *CUDA_RULES.rules]
    listed.append(take_columns_of_joint_product)
    modules = pkgutil.walk_packages(onnxjit.__path__, "onnxjit.")
    compiler = [each.name for each in modules if re.search(r"\.(passes|cpu|cuda)\.", each.name)]
    values = (x for name in compiler for x in vars(importlib.import_module(name)).values())
    assert Counter(listed) == Counter({x for x in values if isinstance(x, Rule)})
