"""Run the long measurements of docs/benchmarks.md. Each also checks its results. Needs Linux."""

import argparse
import importlib
import os
import subprocess
import sys

NAMES = ("growth", "memory", "large", "kills", "crowding")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)} (all)")
    names = parser.parse_args().names or NAMES
    for name in set(names) - set(NAMES):
        parser.error(f"there is no measurement named {name}")
    if len(names) > 1:
        # A process for each, so that none inherits the memory or the threads of another.
        return any([subprocess.call([sys.executable, "-m", __package__, name]) for name in names])  # noqa: C419
    os.environ["ONNXJIT_CACHE_DIR"] = "off"
    for line in importlib.import_module(f"{__package__}.{names[0]}").measure():
        print(f"{names[0]}: {line}", flush=True)
    return 0


sys.exit(main())
