"""Starts each model of a folder (NAME/model.onnx, with inputs in NAME/SET.npz) in new processes.

Times run from the import to the first answer. A cold start has an empty disk cache, and a warm one
the cache that the cold one left. Warm starts take turns with ONNX Runtime's, and medians are shown.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from onnxjit.tools import inspection, start_up

COLD_SECONDS, SPARE_BYTES = 10, 150e6
# A sleeping process still runs the probe's own few lines.
IDLE_CORES, IDLE_SECONDS = 0.005, 0.2


def median(starts):
    return {key: statistics.median(start[key] for start in starts) for key in starts[0]}


def measure(model, inputs, arguments):
    options, feed = {"intra_op_num_threads": arguments.threads}, dict(np.load(inputs))
    with tempfile.TemporaryDirectory() as cache:

        def start(runtime, idle_seconds=0):
            return start_up.measure(runtime, str(model), options, feed, cache, idle_seconds)

        start("onnxruntime")  # Brings the model into the system's file cache.
        cold = start("onnxjit", IDLE_SECONDS)
        rounds = [(start("onnxjit"), start("onnxruntime")) for _ in range(arguments.rounds)]
    warm, peer = map(median, zip(*rounds, strict=True))
    return {
        "model": model.parent.name,
        "inputs": inputs.stem,
        "weight_bytes": inspection.count_weight_bytes(str(model)),
        "onnxruntime": peer,
        "warm": warm,
        "cold": cold,
    }


def misses(row):
    peer, warm, cold = row["onnxruntime"], row["warm"], row["cold"]
    allowed_bytes = peer["peak_bytes"] + SPARE_BYTES
    met = {
        "warm time": warm["seconds"] <= peer["seconds"],
        "cold time": cold["seconds"] < COLD_SECONDS,
        "warm memory": warm["peak_bytes"] <= allowed_bytes,
        "cold memory": cold["peak_bytes"] <= allowed_bytes + row["weight_bytes"],
        "idle": cold["idle_cores"] < IDLE_CORES,
    }
    return [target for target, is_met in met.items() if not is_met]


def format_row(row):
    starts = [row[name] for name in ("onnxruntime", "warm", "cold")]
    times = "".join(f"{start['seconds']:8.3f}" for start in starts)
    sizes = [*(start["peak_bytes"] for start in starts), row["weight_bytes"]]
    memory = "".join(f"{size / 1e6:8.0f}" for size in sizes)
    idle = f"{row['cold']['idle_cores']:7.1%}"
    return f"{row['model']:22}{row['inputs']:12}{times}{memory}{idle}  {', '.join(misses(row))}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_up", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default="", help="a regular expression for their names")
    parser.add_argument("--all-inputs", action="store_true", help="not only each model's first set")
    parser.add_argument("--threads", type=int, default=0, help="default: each runtime's own choice")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the rows here")
    arguments = parser.parse_args()
    names = "".join(f"{name:>8}" for name in ["ORT", "warm", "cold"] * 2 + ["weights"])
    print(f"{'':34}{'seconds':>24}{'peak megabytes':>24}\n{'':34}{names}   idle  missed")
    rows = []
    for model in sorted(arguments.folder.expanduser().glob("*/model.onnx")):
        sets = sorted(model.parent.glob("*.npz"))[: None if arguments.all_inputs else 1]
        for inputs in sets if re.search(arguments.models, model.parent.name) else ():
            rows.append(measure(model, inputs, arguments))
            print(format_row(rows[-1]).rstrip(), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    return int(not rows or any(map(misses, rows)))


if __name__ == "__main__":
    sys.exit(main())
