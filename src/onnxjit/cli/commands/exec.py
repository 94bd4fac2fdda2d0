"""Run a program in which `import onnxruntime` gives onnxjit, as it does in its child processes.

The program's Python must have onnxjit installed. It takes this process's place, so signals and the
exit code are its own.

example:
  onnxjit exec -- python app.py --port 8000
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys

from onnxjit import compat
from onnxjit.cli import terminal

# As shells report them.
_USAGE, _NOT_EXECUTABLE, _NOT_FOUND = 2, 126, 127


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--] COMMAND [ARGUMENT ...]"
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        terminal.note("onnxjit exec: name a command, as in: onnxjit exec -- python app.py")
        return _USAGE
    environment = compat.with_alias(os.environ)
    try:
        if sys.platform == "win32":
            return subprocess.call(words, env=environment)
        # Python ignores this signal, and the program would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvpe(words[0], words, environment)
    except OSError as error:
        terminal.note(f"onnxjit exec: {words[0]}: {error.strerror}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
