"""Fetches a model that is named by an hf:// address."""

from __future__ import annotations

import importlib
import posixpath
from pathlib import Path
from typing import Any

from onnxjit.base.errors import Fail, InvalidArgument, NoSuchFile
from onnxjit.frontend.load.storage import Storage, is_inside_folder

_SCHEME = "hf://"
_FORM = f"an address is {_SCHEME}[TYPE/]ORG/REPO[@REVISION]/FILE"


def local_path(model: str) -> str:
    """Return a path as it is. Download an address, with its external data, to the hub's cache."""
    if not model.startswith(_SCHEME):
        return model
    hub = _import_hub()
    address = _parse(hub, model)

    def download(file: str, revision: str | None) -> str:
        try:
            return hub.hf_hub_download(address.id, file, repo_type=address.type, revision=revision)
        except Exception as error:  # Its classes vary with the hub's release and HTTP client.
            kind = NoSuchFile if "NotFound" in type(error).__name__ else Fail
            raise kind(f'cannot download "{file}": {error}') from error

    from onnxjit.frontend.load import loader

    file = posixpath.normpath(address.path_in_repo)
    path = download(file, address.revision)
    # The data must come from the same commit, even if the branch moves. It names the snapshot.
    commit = Path(path).parents[file.count("/")].name
    with Storage(path) as storage:
        locations = loader.external_locations(loader.parse(storage))
    # Any other location is refused when the model is loaded.
    for location in filter(is_inside_folder, locations):
        download(posixpath.normpath(posixpath.join(posixpath.dirname(file), location)), commit)
    return path


def _import_hub() -> Any:
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError:
        hub = None
    if not hasattr(hub, "parse_hf_uri"):
        raise Fail(f"{_SCHEME} needs huggingface_hub 1.13 or later: pip install 'onnxjit[hub]'")
    return hub


def _parse(hub: Any, text: str) -> Any:
    try:
        address = hub.parse_hf_uri(text)
    except ValueError as error:
        raise InvalidArgument(f"{_FORM}. {error}") from None
    if address.is_bucket:
        raise InvalidArgument("a bucket's files are not cached: download the model, and name that")
    if not address.path_in_repo or not is_inside_folder(address.path_in_repo):
        raise InvalidArgument(f"{_FORM}, and this one names no file of {address.id}")
    return address
