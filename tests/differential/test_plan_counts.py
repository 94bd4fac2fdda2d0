import pytest

from onnxjit.engine import jit
from tests.differential import plan_counts


@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_and_values_need_few_plans(seed):
    assert plan_counts.fault(seed) is None


def test_a_place_that_never_settles_is_found(monkeypatch):
    monkeypatch.setattr(jit, "_SPECIAL_PLANS", 100)
    monkeypatch.setattr(jit, "_WHOLE_PLANS", 100)
    faults = (plan_counts.fault(seed, calls=8) or "" for seed in range(100))
    assert any(fault.startswith("compilations") for fault in faults)
