"""Puts a finished draft in the place of a file."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path


def replace(draft: Path, target: Path) -> None:
    """Whoever could not read the old file cannot read the new one."""
    if target.is_file():
        old = target.stat()
        if hasattr(os, "chown"):
            # One at a time, since any member may set the group, and only root the owner.
            for owner, group in (-1, old.st_gid), (old.st_uid, -1):
                with contextlib.suppress(OSError):
                    os.chown(draft, owner, group)
        # Some file systems have no modes, and refuse to set one.
        with contextlib.suppress(PermissionError):
            shutil.copystat(target, draft)  # Unlike `copymode`, it also copies access lists.
            if draft.stat().st_gid != old.st_gid:
                draft.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)
        os.utime(draft)
    draft.replace(target)
