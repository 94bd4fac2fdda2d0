"""The models that are loaded, and the files that they come from."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import re
import weakref
from collections.abc import Callable
from pathlib import Path

from onnxjit import InferenceSession, OnnxJitError
from onnxjit.serve.config import Config
from onnxjit.serve.errors import (
    Conflict,
    LegacyClientError,
    NoSuchResource,
    Overloaded,
    RequestError,
    brief,
)
from onnxjit.serve.models.model import ServedModel
from onnxjit.serve.process import return_memory
from onnxjit.serve.sessions_api.options import ModelOptions
from onnxjit.serve.sessions_api.prepare import MODEL_NAME, VERSION_NAME
from onnxjit.serve.transport.promises import Handler, Threads

_log = logging.getLogger("MODELS")
_MAX_WAITING_LOADS = 64


class Store:
    """A request keeps the model that it found, so replacing or removing one disturbs no run."""

    def __init__(self, config: Config) -> None:
        self.models: dict[tuple[str, str], ServedModel] = {}
        self.latest: dict[str, str] = {}  # The latest loaded version of each model.
        self._folder = config.model_dir
        self._prepared = {(name, version): option for name, version, option in config.prepare_model}
        self._files = {
            key: path
            for key, option in self._prepared.items()
            if type(path := option.get("path")) is str
        }
        self._loop = asyncio.get_running_loop()
        # With one thread, loads take effect in the order that they were asked for.
        self.loader = Threads("load", 1)
        self._collection_is_due = False

    def find(self, name: str, version: str) -> ServedModel:
        model = self.models.get((name, version))
        if model is None:
            check_names(name, version)
            raise NoSuchResource("session not found")
        return model

    def versions(self, name: str) -> list[str]:
        """The versions that are loaded, the latest last."""
        return sorted(
            (version for each, version in self.models if each == name), key=_version_order
        )

    def options(self, name: str, version: str) -> ModelOptions:
        """Those of the command line, or else the defaults."""
        return ModelOptions(self._prepared.get((name, version)))

    def check_absent(self, name: str, version: str) -> None:
        check_names(name, version)
        if (name, version) in self.models:
            raise Conflict("session already exists")

    async def load(
        self,
        name: str,
        version: str,
        options: ModelOptions,
        *,
        upload: Callable[[], bytes] | None = None,
        replace: bool = False,
    ) -> ServedModel:
        if self.loader.pending >= _MAX_WAITING_LOADS:
            raise Overloaded(f"{_MAX_WAITING_LOADS} models are waiting to load; try again later")
        model = await self.loader.run(self._build, name, version, options, upload)
        if not replace:
            self.check_absent(name, version)
        elif replaced := self.models.get((name, version)):
            self._release(replaced)
        self.models[name, version] = model
        self.latest[name] = self.versions(name)[-1]
        for warning in options.warnings:
            _log.warning("%s:%s: %s", name, version, warning)
        _log.info("loaded %s:%s", name, version)
        return model

    def _build(
        self, name: str, version: str, options: ModelOptions, upload: Callable[[], bytes] | None
    ) -> ServedModel:
        # A model given as bytes has no folder, so it can reach no external data.
        source = upload() if upload else options.path or self._locate(name, version)
        try:
            return ServedModel(name, version, source, options)
        except OnnxJitError as error:
            raise RequestError(f"Failed to load the model: {error.detail}") from None

    def remove(self, name: str, version: str) -> None:
        self._release(self.find(name, version))
        del self.models[name, version]
        if remaining := self.versions(name):
            self.latest[name] = remaining[-1]
        else:
            del self.latest[name]
        _log.info("unloaded %s:%s", name, version)

    def _release(self, model: ServedModel) -> None:
        profiled = model.session if model.session.get_session_options().enable_profiling else None
        # Once now, in case a cycle holds the model, and again when its last run has let go of it.
        self._collect_soon()
        weakref.finalize(model, self._retire, profiled).atexit = False

    def _retire(self, profiled: InferenceSession | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(lambda: Handler(self._end_profile(profiled)))

    async def _end_profile(self, session: InferenceSession | None) -> None:
        if session is not None:
            await self.loader.run(_write_profile, session)
        self._collect_soon()

    def _collect_soon(self) -> None:
        if not self._collection_is_due:
            self._collection_is_due = True
            self._loop.call_later(0.05, lambda: Handler(self._collect()))

    async def _collect(self) -> None:
        self._collection_is_due = False
        await self.loader.run(return_memory)

    def close(self) -> None:
        for model in self.models.values():
            if model.session.get_session_options().enable_profiling:
                _write_profile(model.session)

    def _locate(self, name: str, version: str) -> str:
        if path := self._files.get((name, version)):
            return path
        if not self._folder:
            raise LegacyClientError("Model file not found: the server has no --model-dir")
        # Not `os.path.join`, which would take a version with a leading slash as absolute.
        stem = f"{self._folder}/{name}/{version}"
        for path in (f"{stem}/model.onnx", f"{stem}.onnx"):
            if os.path.isfile(path):
                return path
        raise LegacyClientError(f"Model file not found: {stem}.onnx")

    def stored_versions(self, name: str) -> list[str]:
        """The versions of a model in the folder or on the command line, the latest last."""
        versions = {version for each, version in self._files if each == name}
        if self._folder and MODEL_NAME.fullmatch(name):
            folder = Path(self._folder, name)
            with contextlib.suppress(OSError):
                versions |= {path.parent.name for path in folder.glob("*/model.onnx")}
                versions |= {path.stem for path in folder.glob("*.onnx")}
        return sorted(filter(VERSION_NAME.fullmatch, versions), key=_version_order)

    def stored(self) -> set[tuple[str, str]]:
        names = os.listdir(self._folder) if self._folder else []
        names += [name for name, _ in self._files]
        return {(name, version) for name in names for version in self.stored_versions(name)}


def check_names(name: str, version: str) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise LegacyClientError(
            f"Invalid model name: {brief(name)}. Use letters, digits, '-' and '_'."
        )
    if not VERSION_NAME.fullmatch(version):
        raise LegacyClientError(
            f"Invalid model version: {brief(version)}. Use letters, digits, '-', '_' and '/'."
        )


def _version_order(version: str) -> list[tuple[int, str]]:
    """Orders numbers within versions by value, so that v10 follows v9."""
    return [(len(part) * part.isdigit(), part) for part in re.findall(r"\d+|\D+", version)]


def _write_profile(session: InferenceSession) -> None:
    try:
        _log.info("wrote the profile %s", session.end_profiling())
    except (OSError, OnnxJitError) as error:
        _log.error("cannot write a profile: %s", error)
