"""Kills a process while it compiles into the cache, and checks the starts that follow."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from onnxjit.engine.cache import store
from tests.reliability.cached import SavedModel


def forked(function, *arguments):
    """Return the number of a new process, which exits with 0 if `function` returns."""
    if process := os.fork():
        return process
    try:
        function(*arguments)
        os._exit(0)
    finally:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def kill_compilations(folder, rounds):
    """Count the rounds by what the kill left in the cache."""
    model, left = SavedModel(Path(folder, "model.onnx"), width=1 << 15), Counter()
    model.check()  # Imports the compiler, so that the kills fall within the work.
    root = Path(folder, "cache")
    os.environ[store.DIRECTORY] = str(root)
    store.Cache.from_environment().clear()
    start = time.monotonic()
    assert os.waitpid(forked(model.check), 0)[1] == 0
    seconds = time.monotonic() - start
    for _ in range(rounds):
        store.Cache.from_environment().clear()
        process = forked(model.check)
        time.sleep(random.random() * seconds)
        os.kill(process, signal.SIGKILL)
        assert os.waitpid(process, 0)[1] in (0, signal.SIGKILL)
        if any(root.glob("*/*.part")):
            left["a record half written"] += 1
        else:
            left["whole records" if any(root.glob("*/*")) else "nothing"] += 1
        model.check()
        assert model.check() == 0, "the start after the kill did not mend the cache"
    return left


def in_own_process(folder, rounds):
    """Return a summary. The work forks and changes the environment, so it is kept apart."""
    command = [sys.executable, "-m", __name__, str(folder), str(rounds)]
    return subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).strip()


if __name__ == "__main__":
    counts = kill_compilations(sys.argv[1], int(sys.argv[2]))
    print(", ".join(f"{count} left {state}" for state, count in counts.most_common()))
