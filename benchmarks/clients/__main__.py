"""Compare results and end-to-end times: python -m benchmarks.clients [JOB ...]

Needs the packages in requirements.txt beside this file, and fetches models from Hugging Face.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.clients import jobs
from onnxjit.tools.comparison import compare

PREFIXES = {"onnxruntime": [], "onnxjit": [sys.executable, "-m", "onnxjit", "exec", "--"]}
# On this voice, onnxruntime differs from itself by more than 1e-4 when its optimizer is turned off.
TOLERANCES = {"piper_tts": 2e-3}
QUIET = {
    "ORT_DISABLE_TELEMETRY": "1",
    "ANONYMIZED_TELEMETRY": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def measure(job, runtime):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.npy")
        command = [*PREFIXES[runtime], sys.executable, jobs.__file__, job, path]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | QUIET)
        if done.returncode:
            sys.exit(f"{job} failed on {runtime}:\n{done.stderr}")
        report = json.loads(done.stdout.splitlines()[-1])
        assert report["runtime"] == runtime
        return report["best"], np.load(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(jobs.JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'best milliseconds':20}{'onnxruntime':>12}{'onnxjit':>10}{'speed-up':>10}{'error':>8}")
    problems = []
    for job in arguments.jobs or jobs.JOBS:
        rounds = [[measure(job, runtime) for runtime in PREFIXES] for _ in range(arguments.rounds)]
        (theirs, expected), (ours, got) = (
            min(turns, key=lambda turn: turn[0]) for turns in zip(*rounds, strict=True)
        )
        difference = compare(got, expected, TOLERANCES.get(job))
        problems += [f"{job}: {difference.problem}"] if difference.problem else []
        times = f"{theirs * 1e3:12.1f}{ours * 1e3:10.1f}{theirs / ours:10.2f}"
        print(f"{job:20}{times}{difference.error:8.0e}", flush=True)
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
