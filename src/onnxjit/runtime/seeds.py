"""Where random operators get their keys."""

from __future__ import annotations

import os
import random
from collections.abc import Callable

import numpy as np

from onnxjit.base.dtypes import Array

_shared = random.Random()
if hasattr(os, "register_at_fork"):  # Otherwise forked workers would repeat each other.
    os.register_at_fork(after_in_child=_shared.seed)


def set_seed(seed: int) -> None:
    """Make the random operators that have no `seed` attribute repeatable from here on."""
    global _shared
    _shared = random.Random(int(seed) % (1 << 64))


def key_source(seed: float | None) -> Callable[[], Array]:
    """Give one node a new key for each run. With a seed, each session sees the same series."""
    own = None if seed is None else random.Random(repr(seed))
    return lambda: np.array((own or _shared).getrandbits(64), np.uint64)
