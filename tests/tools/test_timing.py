"""The timer, on a clock that only the timed calls move."""

import threading
from functools import partial

import pytest

from onnxjit.tools import timing


@pytest.fixture
def spend(monkeypatch):
    spent = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(spent))
    return spent.append


@pytest.mark.parametrize("seconds, min_calls, count", [(0, 1, 1), (0, 4, 4), (5, 1, 3), (4, 1, 2)])
def test_calls_repeat_until_both_limits_are_reached(spend, seconds, min_calls, count):
    assert list(timing.time_calls(partial(spend, 2), seconds, min_calls=min_calls)) == [2] * count


def test_the_mean_covers_every_call(spend):
    durations = iter([1, 2, 6])
    assert timing.mean_time(lambda: spend(next(durations)), 3) == 3


def test_callers_run_at_once():
    meeting = threading.Barrier(3, timeout=60)
    assert len(timing.time_calls(meeting.wait, min_calls=2, callers=3)) == 6


def test_a_failure_stops_the_other_callers():
    def call():
        if threading.current_thread() is own_thread:
            raise KeyboardInterrupt

    own_thread = threading.current_thread()
    with pytest.raises(KeyboardInterrupt):
        timing.time_calls(call, 1e6, callers=2)


@pytest.mark.parametrize("min_rounds, seconds", [(3, 0), (1, 7)])
def test_each_side_comes_first_in_turn(spend, min_rounds, seconds):
    order = []

    def measure(name):
        order.append(name)
        spend(1)
        return name.upper()

    rounds = timing.take_turns({x: partial(measure, x) for x in "abc"}, min_rounds, seconds)
    assert [list(each.items()) for each in rounds] == [[("a", "A"), ("b", "B"), ("c", "C")]] * 3
    assert "".join(order) == "abcbcacab"
