"""Times each model of a folder (NAME/model.onnx, with inputs in NAME/SET.npz) in every runtime."""

import argparse
import json
import re
import statistics
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks.models.contents import read_contents
from benchmarks.models.runtimes import OPENERS, OURS, REFERENCE
from benchmarks.models.workers import Failed, Worker
from onnxjit.backends.cpu import peak

# Of each output's range. Runtimes round quantised activations differently, and all count as right.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-4, 0.2
# Fewer weights may come from a cache, so the bandwidth of memory does not bound them.
_CACHED_BYTES = 64 << 20


def error_of(got, expected):
    """The largest difference as a share of the output's range. Integers must match exactly."""
    if isinstance(expected, dict):
        got, expected = np.array([got[key] for key in expected]), np.array([*expected.values()])
    if isinstance(expected, list):
        return max(map(error_of, got, expected), default=0) if len(got) == len(expected) else np.inf
    if got.shape != expected.shape or expected.dtype.kind != "f":
        return 0 if np.array_equal(got, expected) else np.inf
    scale = max(np.ptp(expected), np.abs(expected).max()) if expected.size else 0
    return float(np.nan_to_num(np.abs(got - expected).max() / scale, nan=np.inf)) if scale else 0


def right_runtimes(workers, inputs, tolerance, notes):
    """Check outputs against ONNX Runtime's; return the error of each runtime that passes."""
    try:
        expected, errors = workers[REFERENCE].ask("answer", inputs), {}
    except Failed as failure:
        notes[f"{REFERENCE} fails on {inputs.parent.name}: {failure}"] = None
        return {}
    for name, worker in workers.items():
        try:
            errors[name] = error_of(worker.ask("answer", inputs), expected)
        except Failed as failure:
            notes[f"{name} fails on {inputs.parent.name}: {failure}"] = None
            continue
        if errors[name] > tolerance:
            notes[f"{name} is wrong on {inputs.parent.name}, by {errors.pop(name):.1e}"] = None
    return errors


def measure(workers, threads, weight_bytes, arguments):
    names = list(workers)
    times, peaks, memory_shares = {name: [] for name in names}, [], []
    for number in range(arguments.rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            times[name].append(workers[name].ask("time", arguments.seconds))
        peaks.append(peak.float32_operations(threads))
        if weight_bytes > _CACHED_BYTES:
            memory_shares.append(weight_bytes / times[OURS][-1] / peak.read_bandwidth(threads))
    medians = {name: statistics.median(times[name]) for name in names}
    ratios = {
        name: statistics.median(np.divide(times[name], times[OURS]))
        for name in names
        if name != OURS
    }
    rate = workers[OURS].ask("operations") / medians[OURS]
    return {
        "seconds": medians,
        "speed_up": ratios,
        "peak_share": rate / statistics.median(peaks),
        "memory_share": statistics.median(memory_shares or [0]),
    }


def measure_model(folder, threads, arguments, notes):
    path = folder / "model.onnx"
    contents = read_contents(path)
    is_exact = arguments.precision == "float32" and not contents.is_rounded
    with ExitStack() as stack:
        workers = {}
        for name in dict.fromkeys([OURS, REFERENCE, *arguments.peers]):
            worker = stack.enter_context(closing(Worker(name, path, threads, arguments.precision)))
            try:
                worker.ask("open")
                workers[name] = worker
            except Failed as failure:
                notes[f"{name} does not load {folder.name}: {failure}"] = None
        for inputs in sorted(folder.glob("*.npz")) if REFERENCE in workers else ():
            tolerance = _TOLERANCE if is_exact else _LOW_PRECISION_TOLERANCE
            errors = right_runtimes(workers, inputs, tolerance, notes)
            timed = {name: workers[name] for name in errors if name in (OURS, *arguments.peers)}
            if OURS in timed and len(timed) > 1:
                row = {"model": folder.name, "inputs": inputs.stem, "threads": threads}
                figures = measure(timed, threads, contents.weight_bytes, arguments)
                yield row | {"error": errors[OURS]} | figures


def format_row(row, runtimes):
    times = (row["seconds"].get(name) for name in runtimes)
    cells = "".join(f"{'-':>12}" if time is None else f"{time * 1e3:12.4g}" for time in times)
    return (
        f"{row['model']:22}{row['inputs']:13}{row['threads']:3}{cells}"
        f"{min(row['speed_up'].values()):10.2f}{row['peak_share']:7.0%}"
        f"{row['memory_share']:8.0%}{row['error']:9.0e}"
    )


def print_summary(rows, arguments):
    speed_ups = [row["speed_up"] for row in rows]
    against = {name: [each[name] for each in speed_ups if name in each] for name in arguments.peers}
    against["the fastest peer"] = [min(each.values()) for each in speed_ups]
    for name, ratios in against.items():
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"against {name}: geometric mean {mean:.2f}, least {min(ratios):.2f}")
    for threads in arguments.threads:
        rate, bandwidth = peak.float32_operations(threads), peak.read_bandwidth(threads)
        print(f"{threads} threads: {rate / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default="", help="a regular expression for their names")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="+", choices=[*OPENERS][1:], default=[*OPENERS][1:])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each runtime in a round")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    arguments = parser.parse_args()
    runtimes, rows, notes = [OURS, *arguments.peers], [], {}
    header = "".join(f"{name:>12}" for name in runtimes)
    print(f"{'milliseconds a call':31}threads{header}  speed-up   peak  memory    error")
    for path in sorted(arguments.folder.expanduser().glob("*/model.onnx")):
        for threads in arguments.threads if re.search(arguments.models, path.parent.name) else ():
            for row in measure_model(path.parent, threads, arguments, notes):
                rows.append(row)
                print(format_row(row, runtimes), flush=True)
    print_summary(rows, arguments)
    print(*notes, sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    return int(not rows or any(note.startswith(OURS) for note in notes))


if __name__ == "__main__":
    sys.exit(main())
