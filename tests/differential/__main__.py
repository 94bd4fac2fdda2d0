"""Compares the compiler with onnx.reference and ONNX Runtime on random graphs."""

import argparse
import faulthandler
import gc
import json
import mmap
import os
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnx

from tests.differential import builds, shrinking, trial
from tests.differential.generator import generate

# For one graph. The time is the processor's, so a busy machine does no harm.
_MAX_SECONDS, _MAX_BYTES = 20, 3 << 30


def _read(log):
    lines = log.read_text().splitlines() if log.exists() else []
    return {record["seed"]: record for record in map(json.loads, lines)}


def _append(log, record):
    with log.open("a") as file:
        print(json.dumps(record), file=file)
    if "fault" in record:
        print(record["seed"], record["fault"], flush=True)


def _work(attempt, seeds, log, progress):
    def announce(record, stage):
        progress[:] = json.dumps({**record, "stage": stage}).encode().ljust(len(progress))

    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds:
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
        announce({"seed": seed}, "the generator")
        record = attempt(seed, announce)
        _append(log, {**record, "seconds": round(time.process_time() - start, 4)})


def run(options):
    """A child does the work, and another takes over if it crashes or hangs."""
    seeds = range(options.first, options.first + options.count)
    log = options.log or Path("build", f"{options.attempt.__name__}.jsonl")
    options.attempt(0)  # So that each child starts with everything imported.
    log.parent.mkdir(parents=True, exist_ok=True)
    progress = mmap.mmap(-1, 1 << 14)
    while remaining := sorted(set(seeds) - _read(log).keys()):
        if (child := os.fork()) == 0:
            try:
                _work(options.attempt, remaining, log, progress)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            record = json.loads(progress[:])
            if (stage := record.pop("stage")) == "ONNX Runtime":
                _append(log, {**record, "peer": "crashes"})
            else:
                _append(log, {**record, "fault": f"[{stage}] Crash: status {status}"})
    records = [record for seed, record in _read(log).items() if seed in seeds]
    _report(records)
    sys.exit(any("fault" in record for record in records))


def _report(records):
    coverage = Counter(dict.fromkeys(trial.rules_and_templates(), 0))
    coverage.update(name for record in records for name in record.get("coverage", ()))
    tables = {
        "Graphs that used each rule and template, or in which a rule declined": coverage,
        "Builds": Counter(name for record in records for name in record.get("builds", ())),
        "ONNX Runtime": Counter(record["peer"] for record in records if "peer" in record),
    }
    if outcomes := Counter(record["outcome"] for record in records if "outcome" in record):
        tables = {"Outcomes": outcomes}
    for title, counts in tables.items():
        print(f"\n{title}", *(f"{counts[name]:7}  {name}" for name in sorted(counts)), sep="\n")
    nodes, seconds = (sum(r.get(key, 0) for r in records) for key in ("nodes", "seconds"))
    failed = [record["seed"] for record in records if "fault" in record]
    print(f"\n{len(records)} graphs, {nodes} nodes, {seconds:.0f} s, {len(failed)} failed", *failed)


def shrink(options):
    trial.trial(0)
    for seed in options.seeds:
        case = generate(seed)
        for build in (builds.Build(), builds.variant(seed)):

            def fault_of(case, build=build):
                return shrinking.isolated(partial(trial.fault, case, build))

            if fault_of(case):
                case = shrinking.shrink(case, fault_of)
                print(f"Seed {seed} [{build}] {fault_of(case)}\n{case}\n", flush=True)
                break
        else:
            print(f"Seed {seed} passes")
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            onnx.save(case.model, options.save / f"{seed}.onnx")
            for call, feed in enumerate(case.feeds):
                np.savez(options.save / f"{seed}-{call}.npz", **feed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, attempt, summary in (
        ("run", trial.trial, "try random graphs, and report on them"),
        (
            "hostile",
            trial.hostile_trial,
            "try corpus cases with spoiled numbers, under guard pages",
        ),
    ):
        running = commands.add_parser(name, help=summary)
        running.add_argument("count", type=int)
        running.add_argument("--first", type=int, default=0, help="the first seed")
        running.add_argument("--log", type=Path, help="seeds that it records are not tried again")
        running.set_defaults(action=run, attempt=attempt)
    shrinker = commands.add_parser("shrink", help="print the smallest form of failing seeds")
    shrinker.add_argument("seeds", type=int, nargs="+")
    shrinker.add_argument("--save", type=Path, help="a folder for the models and their feeds")
    shrinker.set_defaults(action=shrink)
    options = parser.parse_args()
    faulthandler.enable()
    options.action(options)


if __name__ == "__main__":
    main()
