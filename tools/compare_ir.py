"""Compares the code that two commits generate. The exit code is 1 if it differs.

examples:
  python -m tools.compare_ir                 HEAD against the working tree, on the node corpus
  python -m tools.compare_ir main~3 main --models zoo --targets avx2 ptx
  python -m tools.compare_ir --only 'conv|gemm'
"""

import argparse
import difflib
import io
import json
import os
import pickle
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from tools import ir_snapshot
from tools.ir_snapshot import PROCESSORS, SHARED, digest

ROOT = Path(__file__).parents[1]
_SHOWN_CHANGES, _SHOWN_CASES, _SHOWN_LINES = 5, 3, 24


class Failure(Exception):
    """The comparison could not be made."""


@dataclass
class Case:
    model: bytes | str
    feeds: list  # Of dictionaries of arrays, or of the paths of .npz files.
    stamp: str  # Changes with the model and the feeds.


def corpus_cases(store):
    """Each node case as it is, with dynamic sizes, and with constant operands."""
    from tests.conformance import corpus

    # Some cases draw random data, which both sides must share.
    path = store / f"corpus-{version('onnx')}.pickle"
    if not path.exists():
        cases = {}
        for given in corpus.generate():
            variants = {
                "node": given,
                "dynamic": corpus.with_dynamic_sizes(given),
                "constant": corpus.with_constants(given),
            }
            for kind, case in variants.items():
                if case is given or case.model != given.model:
                    names = [value.name for value in case.model.graph.input]
                    feeds = [dict(zip(names, x, strict=True)) for x, _ in case.data_sets]
                    parts = case.model.SerializeToString(), feeds
                    cases[f"{kind}/{case.name}"] = (*parts, digest(pickle.dumps(parts)))
        _write(path, pickle.dumps(cases))
    return {name: Case(*parts) for name, parts in pickle.loads(path.read_bytes()).items()}


def folder_cases(folder):
    cases = {}
    for model in sorted(folder.resolve().glob("*/model.onnx")):
        files = [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in model.parent.iterdir()]
        feeds = sorted(map(str, model.parent.glob("*.npz")))
        stamp = digest(repr(sorted(files)).encode())
        cases[f"{folder.resolve().name}/{model.parent.name}"] = Case(str(model), feeds, stamp)
    if not cases:
        raise Failure(f"{folder} holds no NAME/model.onnx")
    return cases


def _write(path, data):
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(data)
    draft.replace(path)


def _output(command, folder, **environment):
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True)
    if done.returncode:
        message = done.stderr.decode(errors="replace")[-2000:]
        raise Failure(f"{' '.join(command)} ended with the status {done.returncode}:\n{message}")
    return done.stdout


def _compile(checkout, target, cases, arguments):
    def work(names):
        job = {
            "target": target,
            "runs": arguments.run,
            "texts": str(arguments.store / "texts"),
            "cases": {name: (cases[name].model, cases[name].feeds) for name in names},
        }
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(pickle.dumps(job))
            path = os.pathsep.join([str(checkout / "src"), str(checkout)])
            # With -P, the script's own folder does not join the path.
            command = [sys.executable, "-P", ir_snapshot.__file__, file.name]
            return dict(map(json.loads, _output(command, checkout, PYTHONPATH=path).splitlines()))

    shares = [list(cases)[first :: arguments.jobs] for first in range(arguments.jobs)]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(work, filter(None, shares)))
    records = {name: record for result in results for name, record in result.items()}
    records[SHARED]["modules"] = {k: v for x in results for k, v in x[SHARED]["modules"].items()}
    return records


def snapshot(revision, target, cases, arguments):
    """A record for each case. Those of a commit are kept, and those of the working tree are not."""
    repository = arguments.repository
    if revision is None:
        return _compile(repository, target, cases, arguments)
    source = _output(["git", "rev-parse", "--verify", f"{revision}:src"], repository)
    libraries = [version(name) for name in ("llvmlite", "numpy", "onnx")]
    key = [source, Path(ir_snapshot.__file__).read_bytes(), libraries, arguments.run]
    path = arguments.store / f"{digest(repr(key).encode())}-{target}.json"
    kept = json.loads(path.read_bytes()) if path.exists() else {}
    keys = {name: f"{name} {case.stamp}" for name, case in cases.items()}
    if missing := {name: case for name, case in cases.items() if keys[name] not in kept}:
        with tempfile.TemporaryDirectory() as checkout:
            archive = io.BytesIO(_output(["git", "archive", revision], repository))
            with tarfile.open(fileobj=archive) as files:
                files.extractall(checkout, filter="data")
            records = _compile(Path(checkout).resolve(), target, missing, arguments)
        if not records[SHARED]["modules"] and SHARED in kept:
            del records[SHARED]
        kept |= {keys.get(name, name): record for name, record in records.items()}
        _write(path, json.dumps(kept).encode())
    return {name: kept[keys.get(name, name)] for name in (*cases, SHARED)}


def first_change(old, new, *, with_plans):
    """What differs first in two records of a case: a title, and the digests of two texts."""
    if old["refusal"] != new["refusal"]:
        return f"the error at load: {old['refusal']}, and now {new['refusal']}", None, None
    removed = next((name for name in old["modules"] if name not in new["modules"]), None)
    added = next((name for name in new["modules"] if name not in old["modules"]), None)
    if removed or added:
        return f"the code of {new['modules'].get(added) or old['modules'][removed]}", removed, added
    if with_plans and len(old["plans"]) != len(new["plans"]):
        return f"the number of plans: {len(old['plans'])}, and now {len(new['plans'])}", None, None
    pairs = zip(old["plans"], new["plans"], strict=False)
    return next((("the plan", *pair) for pair in pairs if pair[0] != pair[1]), None)


def difference(old, new):
    """A new instruction renumbers all later values, so numbers show only as a last resort."""

    def lines(*texts):
        return list(difflib.unified_diff(*(x.splitlines() for x in texts), n=1, lineterm=""))[2:]

    unnumbered = (re.sub(r"(?<=%)\d+|^\d+(?=:$)", "", x, flags=re.MULTILINE) for x in (old, new))
    return lines(*unnumbered) or lines(old, new)


def report(target, old, new, texts):
    """Print the commonest changes, and return whether there are any."""
    sides = old, new
    names = [name for name in old if name != SHARED]
    modules = {module for side in sides for name in names for module in side[name]["modules"]}
    if not modules:
        raise Failure(f"no case gave any code for {target}")
    with_plans = all(any(record["plans"] for record in side.values()) for side in sides)
    changes = defaultdict(list)
    for name in (*names, SHARED):
        if change := first_change(old[name], new[name], with_plans=with_plans):
            changes[change].append(name)
    count = sum(map(len, changes.values()))
    plans = f"{sum(len(x['plans']) for x in new.values())} plans" if with_plans else "no plans"
    outcome = f"{count} differ" if count else "no difference"
    print(f"{target}: {len(names)} cases, {len(modules)} modules, {plans}: {outcome}", flush=True)
    ranked = sorted(changes.items(), key=lambda entry: -len(entry[1]))
    for (title, *digests), changed in ranked[:_SHOWN_CHANGES]:
        print(f"\n  {title}, in {_some(changed)}")
        if any(digests):
            print(f"  {' -> '.join(str(texts / x) if x else 'nothing' for x in digests)}")
        lines = difference(*((texts / x).read_text(encoding="utf-8") if x else "" for x in digests))
        for line in lines[:_SHOWN_LINES] + ["..."] * (len(lines) > _SHOWN_LINES):
            print(f"    {line[:160]}")
    if rest := [name for _, changed in ranked[_SHOWN_CHANGES:] for name in changed]:
        print(f"\n  other changes, in {_some(rest)}")
    return bool(changes)


def _some(names):
    more = len(names) - _SHOWN_CASES
    return ", ".join(names[:_SHOWN_CASES]) + (f" and {more} more" if more > 0 else "")


def _parse(words):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("old", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    add("new", nargs="?", help="a commit (default: the working tree)")
    add("--targets", nargs="+", choices=PROCESSORS, default=["avx512", "avx2", "sse"])
    add("--models", nargs="+", type=Path, default=[], help="folders of NAME/model.onnx, SET.npz")
    add("--no-corpus", action="store_true", help="leave out ONNX's node cases")
    add("--only", type=re.compile, default="", help="a regular expression for the cases' names")
    add("--run", action="store_true", help="run the code on this machine, to reach every region")
    add("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    add("--repository", type=Path, default=ROOT, help="(default: this one)")
    add("--store", type=Path, default=ROOT / "build" / "compare_ir", help="for the snapshots")
    arguments = parser.parse_args(words)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    arguments.store = arguments.store.resolve()
    arguments.repository = arguments.repository.resolve()
    return arguments


def compare(arguments):
    (texts := arguments.store / "texts").mkdir(parents=True, exist_ok=True)
    cases = {} if arguments.no_corpus else corpus_cases(arguments.store)
    for folder in arguments.models:
        cases |= folder_cases(folder)
    cases = {name: case for name, case in cases.items() if arguments.only.search(name)}
    if not cases:
        raise Failure("no case is left to compare")
    differs = False
    for target in arguments.targets:
        old, new = (snapshot(x, target, cases, arguments) for x in (arguments.old, arguments.new))
        differs |= report(target, old, new, texts)
    return differs


def main(words=None):
    try:
        return int(compare(_parse(words)))
    except Failure as failure:
        print(failure, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
