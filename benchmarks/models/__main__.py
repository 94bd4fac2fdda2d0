"""Times each model of a folder (NAME/model.onnx, with inputs in NAME/SET.npz) in every runtime."""

import argparse
import json
import re
import statistics
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models.contents import read_contents
from benchmarks.models.runtimes import OPENERS, OURS, REFERENCE
from benchmarks.models.workers import Worker, WorkerFailed
from onnxjit.backends.cpu import peak
from onnxjit.tools import comparison, sensitivity
from onnxjit.tools.timing import take_turns

# Fewer weights may come from a cache, so the bandwidth of memory does not bound them.
_CACHED_BYTES = 64 << 20


def judge(got, expected, reference, feed, few_bits):
    """The worst difference between two lists of outputs. `reference` computed `expected`."""
    if few_bits:
        return comparison.compare(got, expected, few_bits=True)
    return sensitivity.worst_difference(got, expected, reference, feed)


def right_runtimes(workers, model, feed, few_bits, notes):
    """Check outputs against ONNX Runtime's; return the error of each runtime that passes."""
    reference, errors = partial(workers[REFERENCE].ask, "answer"), {}
    try:
        expected = reference(feed)
    except WorkerFailed as failure:
        notes[f"{REFERENCE} fails on {model}: {failure}"] = None
        return {}
    for name, worker in workers.items():
        try:
            difference = judge(worker.ask("answer", feed), expected, reference, feed, few_bits)
        except WorkerFailed as failure:
            notes[f"{name} fails on {model}: {failure}"] = None
            continue
        if difference.problem:
            notes[f"{name} is wrong on {model}: {difference.problem}"] = None
        else:
            errors[name] = difference.error
    return errors


def measure(workers, feed, threads, weight_bytes, arguments):
    for worker in workers.values():
        worker.ask("choose_feed", feed)
    turns = {name: partial(x.ask, "time", arguments.seconds) for name, x in workers.items()}
    names = list(workers)
    times, peaks, memory_shares = {name: [] for name in names}, [], []
    for results in take_turns(turns, arguments.rounds):
        for name, seconds in results.items():
            times[name].append(seconds)
        peaks.append(peak.float32_operations(threads))
        if weight_bytes > _CACHED_BYTES:
            memory_shares.append(weight_bytes / results[OURS] / peak.read_bandwidth(threads))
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
    few_bits = arguments.precision != "float32" or contents.has_few_bits
    with ExitStack() as stack:
        workers = {}
        for name in dict.fromkeys([OURS, REFERENCE, *arguments.peers]):
            worker = stack.enter_context(closing(Worker(name, path, threads, arguments.precision)))
            try:
                worker.ask("open")
                workers[name] = worker
            except WorkerFailed as failure:
                notes[f"{name} does not load {folder.name}: {failure}"] = None
        for inputs in sorted(folder.glob("*.npz")) if REFERENCE in workers else ():
            feed = dict(np.load(inputs))
            errors = right_runtimes(workers, folder.name, feed, few_bits, notes)
            timed = {name: workers[name] for name in errors if name in (OURS, *arguments.peers)}
            if OURS in timed and len(timed) > 1:
                row = {"model": folder.name, "inputs": inputs.stem, "threads": threads}
                figures = measure(timed, feed, threads, contents.weight_bytes, arguments)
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
