"""The options of a session and of a run."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from onnxjit.api.custom_ops import OperatorRegistry
from onnxjit.api.ort_value import OrtValue
from onnxjit.base import forking
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidArgument, Unsupported
from onnxjit.frontend.extensions import CustomOperator

if TYPE_CHECKING:
    from onnxjit.runtime.workspace import Workspace


class GraphOptimizationLevel(IntEnum):
    """`ORT_DISABLE_ALL` turns off rewrites and fusion. All other levels turn both on."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """The values of `SessionOptions.execution_mode`, which has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """The values of `SessionOptions.execution_order`, which has no effect."""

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
class SessionOptions(OperatorRegistry):
    """How to load and compile a model. A session reads its options once, when it is made.

    Fields can be passed as keywords or set afterwards. Options pickle.
    """

    intra_op_num_threads: int = 0
    """Most threads in a run, the caller's included. 0 follows CPU affinity and the cgroup quota."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    """`ORT_DISABLE_ALL` turns off rewrites and fusion. The other levels are alike."""
    enable_cpu_mem_arena: bool = True
    """False keeps no memory between runs: neither scratch, nor that of dropped results."""
    enable_profiling: bool = False
    """Time each kernel, for `InferenceSession.get_profile` and `end_profiling`."""
    profile_file_prefix: str = "onnxruntime_profile_"
    """The start of the path that `InferenceSession.end_profiling` writes."""
    optimized_model_filepath: str = ""
    """Where to write a stand-alone copy of the model. Its graph is unchanged."""
    log_severity_level: int = -1
    """0 is verbose and 4 fatal. -1 follows `set_default_logger_severity`."""
    logid: str = ""
    """A label for this session's messages."""

    precision: str = "float32"
    """"bfloat16" allows rounding the operands of matrix products to that type."""
    extra_outputs: Sequence[str] = ()
    """Tensors of the main graph to return after the outputs. They are then not fused away."""

    inter_op_num_threads: int = 0
    """No effect; accepted for programs written for onnxruntime."""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    """No effect; accepted for programs written for onnxruntime."""
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    """No effect; accepted for programs written for onnxruntime."""
    use_per_session_threads: bool = True
    """No effect; accepted for programs written for onnxruntime."""
    use_deterministic_compute: bool = False
    """Makes scatters on a GPU repeatable. On the CPU no result depends on the threads' timing."""
    enable_mem_pattern: bool = True
    """No effect; accepted for programs written for onnxruntime."""
    enable_mem_reuse: bool = True
    """No effect; accepted for programs written for onnxruntime."""
    log_verbosity_level: int = 0
    """No effect; accepted for programs written for onnxruntime."""

    config: ConfigEntries = field(default_factory=ConfigEntries, init=False)
    sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    custom_operators: list[CustomOperator] = field(default_factory=list, init=False)
    data_files: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set a config entry. Any key is accepted; the verbose log names those without effect."""
        self.config.add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """Return a config entry. Raises `RuntimeError` if it is not set."""
        return self.config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every input dimension of this name, so that it compiles as a constant."""
        self.sizes_by_name[name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix every input dimension with this denotation, such as "DATA_BATCH", in any case."""
        self.sizes_by_denotation[denotation.lower()] = _checked_size(denotation, size)

    def add_initializer(self, name: str, value: OrtValue | Array) -> None:
        """Use `value` in place of the model's initializer of this name. Each session copies it."""
        self.initializers[name] = value.numpy() if isinstance(value, OrtValue) else value

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue | Array]
    ) -> None:
        """Call `add_initializer` for each pair. The two lists must have the same length."""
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
        """Always raises `NotImplemented`. Define operators with `register_operator` instead."""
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
    """No effect; accepted for programs written for onnxruntime."""
    log_severity_level: int = -1
    """No effect; accepted for programs written for onnxruntime."""
    log_verbosity_level: int = 0
    """No effect; accepted for programs written for onnxruntime."""
    only_execute_path_to_fetches: bool = False
    """No effect; accepted for programs written for onnxruntime."""

    config: ConfigEntries = field(default_factory=ConfigEntries, init=False)
    _terminate: bool = field(default=False, init=False, repr=False)
    _running: set[Workspace] = field(default_factory=set, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """Set this from any thread to make the runs that use these options raise `Fail`.

        It stops later runs too, until it is cleared.
        """
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        with forking.FORK_LOCK:
            self._terminate = bool(value)
            for workspace in self._running if value else ():
                workspace.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set a config entry. Any key is accepted, and none has an effect."""
        self.config.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """Return a config entry. Raises `RuntimeError` if it is not set."""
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
