"""Checks the CUDA provider on this machine's GPU, and times it. It ends within eight minutes."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SECONDS = 470
_SELF_TESTS = [f"tests/cuda/test_{name}.py" for name in ("provider", "values", "schedules")]
# Each with the seconds that it is sure to get, whatever those before it take.
STAGES = {
    "self-test": (["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *_SELF_TESTS], 130),
    "cases": (["benchmarks.gpu.cases"], 200),
    "benchmark": (["benchmarks.gpu.timing"], 120),
}
_PROBE = """
import sys, onnxjit
from onnxjit.backends.cuda.device import driver
if cause := onnxjit.why_cuda_is_unavailable():
    sys.exit(f"There is no GPU to test: {cause}")
print("GPU 0 has compute capability %d.%d" % driver.device(0).capability, end=", ")
print("and the driver is for CUDA", driver.call("cuDriverGetVersion") // 1000)
"""


def run(arguments, seconds):
    """In a process of its own, since a fault on the GPU ends its use for a whole process."""
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"ONNXJIT_TEST_GPU": "1", "ONNXJIT_CACHE_DIR": "off", "PYTHONUNBUFFERED": "1"}
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=STAGES, help="run one stage")
    only, end = parser.parse_args().only, time.monotonic() + _SECONDS
    if run(["-c", _PROBE], 60) != "passed":
        sys.exit(1)
    waiting, outcomes = [only] if only else list(STAGES), {}
    while waiting:
        name, start = waiting.pop(0), time.monotonic()
        print(f"\n## {name}", flush=True)
        promised = sum(STAGES[later][1] for later in waiting)
        outcome = run(["-m", *STAGES[name][0]], max(0, end - start - promised))
        outcomes[name] = outcome, time.monotonic() - start
    print()
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name}: {outcome} after {seconds:.0f} s")
    sys.exit(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    main()
