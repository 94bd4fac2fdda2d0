"""Which runtimes `python -m benchmarks.models` counts as right."""

import numpy as np
import pytest

from benchmarks.models.__main__ import REFERENCE, right_runtimes


class Runtime:
    def __init__(self, function):
        self._function = function

    def ask(self, method, feed):
        return self._function(feed["x"])


@pytest.mark.parametrize("few_bits, right", [(False, ["close"]), (True, ["close", "noisy"])])
def test_a_large_value_hides_no_wrong_runtime(few_bits, right):
    functions = {
        REFERENCE: lambda x: [x],
        "close": lambda x: [x * np.float32(1 + 1e-6)],
        "noisy": lambda x: [x * np.float32([1, 1.02, 0.98])],
        "wrong": lambda x: [x * np.float32([1, 0, 1])],
        "incomplete": lambda x: [],
    }
    workers, notes = {name: Runtime(each) for name, each in functions.items()}, {}
    errors = right_runtimes(workers, "model", {"x": np.float32([1.7e9, 3, 5])}, few_bits, notes)
    assert list(errors) == [REFERENCE, *right]
    assert {note.split()[0] for note in notes} == functions.keys() - errors.keys()
