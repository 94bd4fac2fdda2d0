"""The `onnxjit` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from onnxjit import OnnxJitError, __version__
from onnxjit.cli.errors import FAILED, INTERRUPTED, PIPE_CLOSED, CommandError
from onnxjit.cli.terminal import note

# Only the module of the chosen command is imported.
COMMANDS = {
    "run": "run a model on files, a table or random inputs",
    "inspect": "describe a model, and say what onnxjit cannot run or compile",
    "serve": "serve models over HTTP, HTTPS, TCP and gRPC",
    "compile": "compile a model into the disk cache",
    "cache": "show or clear the disk cache",
    "verify": "compare results with onnxruntime's or saved ones, or find the first NaN",
    "bench": "measure latency, throughput, start-up time and memory",
    "profile": "time each kernel",
    "exec": "run a program in which `import onnxruntime` gives onnxjit",
    "example": "compile and run a small built-in model",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if "serve" in argv[:1]:
        # Its flags and errors follow onnxruntime-server's rules.
        from onnxjit.cli.commands import serve

        return serve.main(argv[1:])
    parser = argparse.ArgumentParser(
        prog="onnxjit", description="Compiles ONNX models to machine code, and runs them."
    )
    parser.add_argument("--version", action="version", version=f"onnxjit {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.commands.{name}")
            command.description = module.__doc__
            module.configure(command)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's names may be in any script.
    try:
        status: int = module.execute(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (OnnxJitError, CommandError, OSError, MemoryError) as error:
        note(f"onnxjit {argv[0]}: {error.detail if isinstance(error, OnnxJitError) else error}")
        return FAILED
