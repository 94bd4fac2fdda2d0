"""Reads the `option` object of a session."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import onnxjit
from onnxjit import ExecutionMode, GraphOptimizationLevel
from onnxjit.api.config import IN_CHILD, NO_CACHE
from onnxjit.runtime.thread_pool import available_cores
from onnxjit.serve.config import Config
from onnxjit.serve.errors import BadRequest, LegacyClientError, brief

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# A client could use these to start threads that never end, or to keep the shared ones spinning.
_ADMINISTRATOR_ENTRIES = ("session.intra_op_thread_affinities", "session.intra_op.spin_duration_us")
_CUDA = "CUDAExecutionProvider"
_NAMES_A_FILE = re.compile(r"(path|file|file_?name|folder|dir|directory)s?$", re.IGNORECASE)

_CHOICES: dict[str, dict[str, Any]] = {
    "execution_mode": {
        "sequential": ExecutionMode.ORT_SEQUENTIAL,
        "parallel": ExecutionMode.ORT_PARALLEL,
    },
    "graph_optimization_level": {
        **dict.fromkeys(["disable", "disabled", "off"], GraphOptimizationLevel.ORT_DISABLE_ALL),
        "basic": GraphOptimizationLevel.ORT_ENABLE_BASIC,
        "extended": GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
        "layout": GraphOptimizationLevel.ORT_ENABLE_LAYOUT,
        "all": GraphOptimizationLevel.ORT_ENABLE_ALL,
    },
}
_SESSION_TYPES = {
    "intra_op_num_threads": int,
    "inter_op_num_threads": int,
    "execution_mode": str,
    "graph_optimization_level": str,
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "log_severity_level": int,
    "logid": str,
    "enable_profiling": bool,
    "profile_file_prefix": str,
    "optimized_model_filepath": str,
    "free_dimension_overrides": dict,
    "config_entries": dict,
}
_OPTION_TYPES = {
    "input_shape": dict,
    "output_shape": dict,
    "extensions": list,
    "ortextensions_path": str,
    "path": str,
    "session_options": dict,
}


class ModelOptions:
    """The options that were understood. `warnings` names the others."""

    def __init__(self, option: Any, *, is_from_client: bool = False) -> None:
        self.warnings: list[str] = []
        self._is_from_client = is_from_client
        if type(option) is not dict:
            if option is not None:
                self.warnings.append(f"ignored option = {brief(option)}: it is not an object")
            option = {}
        self._cuda = self._read_cuda(option.get("cuda", False))
        rest = {key: value for key, value in option.items() if key != "cuda"}
        known = self._keep("option", rest, lambda key, value: type(value) is _OPTION_TYPES.get(key))
        self.path: str = known.get("path", "")
        self.input_shapes = self._keep("input_shape", known.get("input_shape", {}), _is_shape)
        self.output_shapes = self._keep("output_shape", known.get("output_shape", {}), _is_shape)
        listed = dict(enumerate(known.get("extensions", ())))
        libraries = self._keep("extensions", listed, lambda _, path: type(path) is str).values()
        paths = filter(None, [*libraries, known.get("ortextensions_path")])
        self._libraries: list[str] = list(dict.fromkeys(paths))
        self._session = self._read_session(known.get("session_options", {}))

    def _keep(
        self, section: str, entries: dict[Any, Any], accepts: Callable[[Any, Any], bool]
    ) -> dict[Any, Any]:
        kept = {key: value for key, value in entries.items() if accepts(key, value)}
        self.warnings += [
            f"ignored {section}.{key!s:.80} = {brief(value)}: no such option, or not a value for it"
            for key, value in entries.items()
            if key not in kept
        ]
        return kept

    def _read_cuda(self, value: Any) -> dict[str, str] | None:
        if value is False:
            return None
        if cause := onnxjit.why_cuda_is_unavailable():
            self.warnings.append(f"CUDA is not available, so the model runs on the CPU: {cause}")
            return None
        if type(value) is int:
            value = {"device_id": value}
        given = value if type(value) is dict else {}
        if _as_text(given.get("user_compute_stream", 0)) != "0":
            raise LegacyClientError(
                "cuda.user_compute_stream is an address, which only a program can give"
            )
        return {"device_id": "0", **{key: _as_text(each) for key, each in given.items()}}

    def _read_session(self, given: dict[str, Any]) -> dict[str, Any]:
        session = self._keep("session_options", given, _is_session_option)
        if not 0 <= session.get("log_severity_level", 0) <= 4:
            raise LegacyClientError(
                f"log_severity_level is 0 to 4, not {session['log_severity_level']}"
            )
        prefix = session.pop("profile_file_prefix", "")
        if session.pop("enable_profiling", False):
            session.update(enable_profiling=True, profile_file_prefix=prefix)
        sizes = session.pop("free_dimension_overrides", {})
        if sizes := self._keep("free_dimension_overrides", sizes, lambda _, n: type(n) is int):
            session["free_dimension_overrides"] = sizes
        entries = dict(session.pop("config_entries", {}))
        for key in _ADMINISTRATOR_ENTRIES:
            if self._is_from_client and entries.pop(key, None) is not None:
                self.warnings.append(f"ignored config_entries.{key}: it needs --prepare-model")
        if entries := self._keep("config_entries", entries, _is_config_entry):
            session["config_entries"] = {key: _as_text(value) for key, value in entries.items()}
        return session

    @property
    def config_entries(self) -> dict[str, str]:
        return self._session.get("config_entries", {})

    def check_client(self, config: Config) -> None:
        """Refuse any file that the administrator has not opened to clients."""
        reads = [("path", self.path)] if self.path else []
        reads += [("extensions", path) for path in self._libraries]
        writes = []
        if path := self._session.get("optimized_model_filepath"):
            writes.append(("optimized_model_filepath", path))
        if "enable_profiling" in self._session:
            # The file's name continues the prefix, so only the folder counts.
            writes.append(
                ("enable_profiling", os.path.dirname(self._session["profile_file_prefix"]))
            )
        for key, value in self.config_entries.items():
            if _NAMES_A_FILE.search(key):
                (reads if key == DATA_FOLDER else writes).append((key, value))
        for flag, roots, uses in (
            ("--client-read-paths", config.client_read_paths, reads),
            ("--client-write-paths", config.client_write_paths, writes),
        ):
            for key, path in uses:
                if not any(_is_within(path, root) for root in roots):
                    raise BadRequest(f"{key} names {brief(path or '.')}, which is outside {flag}")

    def create_session(self, source: str | bytes) -> onnxjit.InferenceSession:
        options = onnxjit.SessionOptions()
        for key, value in self._session.items():
            if type(value) is not dict:
                setattr(options, key, _CHOICES[key][value] if key in _CHOICES else value)
        # The threads are shared by all sessions, and never end.
        cores = available_cores() if self._is_from_client else os.cpu_count() or 1
        options.intra_op_num_threads = min(options.intra_op_num_threads, cores)
        for name, size in self._session.get("free_dimension_overrides", {}).items():
            options.add_free_dimension_override_by_name(name, size)
        entries = {**self.config_entries, IN_CHILD: "1"}
        if isinstance(source, bytes):
            entries[NO_CACHE] = "1"  # Nothing of an upload may stay on the disk.
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        for path in self._libraries:
            options.register_custom_ops_library(path)
        providers = [(_CUDA, self._cuda)] if self._cuda else []
        return onnxjit.InferenceSession(source, options, [*providers, ("CPUExecutionProvider", {})])

    def echo(self, session: onnxjit.InferenceSession) -> dict[str, Any]:
        """The options in force, as a session object shows them."""
        echo: dict[str, Any] = {"cuda": False}
        if self._cuda and (stored := session.get_provider_options().get(_CUDA)):
            texts = {key: stored.get(key, asked) for key, asked in self._cuda.items()}
            echo["cuda"] = {
                key: int(text) if text.isdecimal() else text for key, text in texts.items()
            }
        extras = {"extensions": self._libraries, "session_options": self._session}
        return echo | {key: value for key, value in extras.items() if value}


def _is_shape(name: str, value: Any) -> bool:
    return type(value) is list and all(type(size) is int for size in value)


def _is_session_option(key: str, value: Any) -> bool:
    return type(value) is _SESSION_TYPES.get(key) and value in _CHOICES.get(key, [value])


def _is_config_entry(key: str, value: Any) -> bool:
    return bool(key) and type(value) in (str, bool, int)


def _as_text(value: Any) -> str:
    return str(int(value) if type(value) is bool else value)


def _is_within(path: str, root: str) -> bool:
    return "\0" not in path and os.path.commonpath([os.path.realpath(path), root]) == root
