"""`onnxjit serve`, which is also installed as `onnxruntime_server`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from onnxjit.serve.config import read_config
from onnxjit.serve.errors import ConfigError


def main(arguments: Sequence[str] | None = None) -> int:
    """Without `arguments`, act as `onnxruntime_server`, which ignores positional ones."""
    try:
        if arguments is None:
            config = read_config("onnxruntime_server", sys.argv[1:], os.environ, takes_files=False)
        else:
            config = read_config("onnxjit serve", arguments, os.environ, takes_files=True)
        from onnxjit.serve.server import serve

        return serve(config)
    except ConfigError as error:
        print(f"Config process error:\n{error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        print(f"The server needs {error.name}: install onnxjit's [server] extra.", file=sys.stderr)
    return 1
