"""Makes `import onnxruntime` give onnxjit.

The folder `site` holds a small package of that name, with its distribution's metadata. Putting the
folder first on the path wins the import without loading or touching the real package.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

SITE = str(Path(__file__).with_name("site"))


def install() -> None:
    """Take the name `onnxruntime` in this interpreter, and in those that it starts.

    Raises `RuntimeError` if the real package has been imported already.
    """
    loaded = sys.modules.get("onnxruntime")
    if loaded and not is_alias(loaded):
        raise RuntimeError(
            "onnxruntime is already imported, and its users would keep it: call "
            "onnxjit.compat.install() earlier, or start the program with `onnxjit exec`"
        )
    sys.path[:] = [SITE, *(entry for entry in sys.path if entry != SITE)]
    os.environ.update(with_alias(os.environ))


def is_alias(module: object) -> bool:
    """Whether `module` is our `onnxruntime`, and not the real package."""
    return Path(getattr(module, "__file__", None) or "").is_relative_to(SITE)


def with_alias(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment`, changed so that Python programs started in it get the alias."""
    previous = environment.get("PYTHONPATH")
    others = [entry for entry in previous.split(os.pathsep) if entry != SITE] if previous else []
    return {**environment, "PYTHONPATH": os.pathsep.join([SITE, *others])}
