"""The options of a session and of a run."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from onnxjit.api.custom_ops import Registering
from onnxjit.api.ort_value import OrtValue
from onnxjit.base import forking
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidArgument, Unsupported
from onnxjit.frontend.extensions import CustomOperator

if TYPE_CHECKING:
    from onnxjit.runtime.workspace import Workspace


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class ConfigEntries(dict[str, str]):
    """Any key is accepted, since servers pass their users' entries through."""

    def add(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"a config entry is two strings, not {key!r} and {value!r}")
        self[key] = value

    def __missing__(self, key: str) -> str:
        raise RuntimeError(f'the config entry "{key}" is not set')

    def is_on(self, key: str) -> bool:
        return self.get(key) == "1"


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(Registering):
    """How to load and compile a model. A session reads its options once, when it is made."""

    intra_op_num_threads: int = 0  # 0 follows CPU affinity and the control group's quota.
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    logid: str = ""

    # Beyond onnxruntime.
    precision: str = "float32"  # Or "bfloat16", for the operands of matrix products.
    extra_outputs: Sequence[str] = ()  # Intermediate tensors to return after the model's outputs.

    # These have no effect.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False  # No result depends on how threads share the work.
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_verbosity_level: int = 0

    config: ConfigEntries = field(default_factory=ConfigEntries, init=False)
    sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    custom_operators: list[CustomOperator] = field(default_factory=list, init=False)
    data_files: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config.add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self.config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every input dimension of this name, so that it compiles as a constant."""
        self.sizes_by_name[name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.sizes_by_denotation[denotation.lower()] = _checked_size(denotation, size)

    def add_initializer(self, name: str, value: OrtValue | Array) -> None:
        """Use `value` in place of the model's initializer of this name."""
        self.initializers[name] = value.numpy() if isinstance(value, OrtValue) else value

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue | Array]
    ) -> None:
        _check_parallel(names, values)
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supply the contents of external data files, under the names that the model uses."""
        _check_parallel(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            view = memoryview(buffer).cast("B")
            if not 0 <= length <= len(view):
                raise InvalidArgument(f'the buffer "{name}" has {len(view)} bytes, not {length}')
            whole = length == len(view) and not isinstance(buffer, memoryview)
            self.data_files[os.path.normpath(name)] = buffer if whole else bytes(view[:length])

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(f'cannot load "{path}": native operator libraries are not supported')

    def snapshot(self) -> SessionOptions:
        """A copy that later changes to this object do not reach. Weights are shared."""
        duplicate = copy.copy(self)
        for name in self.__slots__:
            setattr(duplicate, name, copy.copy(getattr(self, name)))
        return duplicate


def _checked_size(name: str, size: int) -> int:
    if size < 0:
        raise InvalidArgument(f'the dimension "{name}" cannot have the size {size}')
    return int(size)


def _check_parallel(*lists: Sequence[Any]) -> None:
    if len({len(each) for each in lists}) > 1:
        raise InvalidArgument(f"the lists differ in length: {[len(each) for each in lists]}")


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    """Options of a run. One object may serve many runs at once."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False

    config: ConfigEntries = field(default_factory=ConfigEntries, init=False)
    _terminate: bool = field(default=False, init=False, repr=False)
    _running: set[Workspace] = field(default_factory=set, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """Set this from any thread to make the runs that use these options raise `Fail`."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        with forking.FORK_LOCK:
            self._terminate = bool(value)
            for workspace in self._running if value else ():
                workspace.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self.config[key]

    @contextmanager
    def watching(self, workspace: Workspace) -> Iterator[None]:
        """Let `terminate` reach `workspace`, which is unharmed unless this raises."""
        try:
            with forking.FORK_LOCK:
                self._running.add(workspace)
                if self._terminate:
                    workspace.cancel()
            workspace.check_running()
            yield
        finally:
            with forking.FORK_LOCK:
                self._running.discard(workspace)
        workspace.check_running()

    def __getstate__(self) -> dict[str, Any]:
        names = (name for name in self.__slots__ if name != "_running")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RunOptions.__init__(self)
        for name, value in state.items():
            setattr(self, name, value)
