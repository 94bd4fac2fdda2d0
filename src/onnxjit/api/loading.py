"""Makes a runner of a model and options. `onnx` and the compiler are imported only when needed."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Sequence, Set
from itertools import chain
from typing import TYPE_CHECKING

from onnxjit.api import config
from onnxjit.api.caching import CachedModel
from onnxjit.api.custom_ops import PROCESS
from onnxjit.api.logs import Severity, log
from onnxjit.api.options import GraphOptimizationLevel, SessionOptions
from onnxjit.api.profiling import Profiler
from onnxjit.api.runner import Runner
from onnxjit.base import forking, progress
from onnxjit.base.errors import Fail, InvalidArgument
from onnxjit.base.interruptions import ignoring
from onnxjit.base.settings import Settings
from onnxjit.base.signature import Signature
from onnxjit.engine.engine import Engine
from onnxjit.frontend.extensions import CPU, DeviceProvider, Extensions, Placement, Provider
from onnxjit.frontend.load.storage import Storage
from onnxjit.runtime import thread_pool

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxjit.engine.jit import Jit
    from onnxjit.frontend.load.graph import Model

_PRECISIONS = ("float32", "bfloat16")
_MAX_VARIANTS = 8  # Sets of overridden initializers.


class LoadedModel:
    """What a session needs of its model. A warm start reads only the disk cache."""

    @forking.postponed()
    def __init__(
        self, source: str | bytes, options: SessionOptions, providers: Sequence[Provider] = ()
    ) -> None:
        self._source = os.path.abspath(source) if isinstance(source, str) else source
        self._options = options
        self._settings = _settings(options)
        operators = [*options.custom_operators, *PROCESS.custom_operators]
        self._extensions = Extensions(operators, providers)
        self.has_device = any(isinstance(each, DeviceProvider) for each in providers)
        config.log_unused(options)
        self._workers = config.read_workers(options)
        self.profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        self.cache_key: str | None = None
        self._model: Model | None = None
        self._overridden: dict[frozenset[str], Runner] = {}
        with open_storage(source, options) as storage:
            engine = self._start_warm(storage)
            if engine is None:
                engine = self._start_cold(storage)
                if self.cache_key and options.config.is_on(config.NO_SECOND_COPY):
                    # A warm engine holds only the packed weights, and leaves the others on disk.
                    engine = self._start_warm(storage) or engine
        self.paths = [source, *storage.paths] if isinstance(source, str) else storage.paths
        self.runner = self._make_runner(engine)
        self._overridable = {value.name for value in self.signature.overridable}

    def _start_warm(self, storage: Storage) -> Engine | None:
        self._cached = CachedModel.open(storage, self._options, self._settings, self._extensions)
        if not (self._cached and (head := self._cached.read_head())):
            return None
        (self.signature, outline), self.cache_key = head, self._cached.key
        # A weak reference, since a cycle would keep the weights until the next collection.
        loaded = weakref.proxy(self)
        engine = Engine(
            outline,
            self._settings,
            lambda: loaded._make_jit(loaded._read_again()),
            self._cached.read_segments(),
        )
        engine.keep = self._cached.write_segment
        return engine

    def _start_cold(self, storage: Storage) -> Engine:
        progress.report("reading the model")
        model, proto = _read(storage, self._options)
        progress.report("tracing the graph")
        engine = self._compile(model)
        progress.report("finishing")
        self.signature = _infer_signature(model, proto, self._options)
        self._model = model if self.signature.overridable else None
        if self._cached and not engine.jit.program.is_extended:
            with ignoring(Fail):  # A file has changed since it was read.
                self._cached.confirm(storage)
                segments = list(chain.from_iterable(engine.segments.values()))
                if self._cached.write(model, self.signature, engine.outline, segments):
                    self.cache_key, engine.keep = self._cached.key, self._cached.write_segment
        return engine

    def _read_again(self) -> Model:
        if self._model is None:
            assert self._cached is not None
            self._model = self._cached.read_model()
            if self._model is None:
                with open_storage(self._source, self._options) as storage:
                    if not self._cached.describes(storage):
                        raise Fail("the model's files have changed, and its cached copy is damaged")
                    self._model, _ = _read(storage, self._options)
        return self._model

    def runner_for(self, fed: Set[str]) -> Runner:
        """Initializers compile as constants, so those that are fed need a program of their own."""
        if self._overridable.isdisjoint(fed):
            return self.runner
        names = frozenset(fed & self._overridable)
        runner = self._overridden.get(names)
        if runner is None:
            with progress.compiling():
                runner = self._runner_without(names)
                variants = [*self._overridden.items(), (names, runner)]
                self._overridden = dict(variants[-_MAX_VARIANTS:])
        return runner

    @forking.postponed()
    def _runner_without(self, initializers: Set[str]) -> Runner:
        model = self._read_again()
        kept = {n: x for n, x in model.graph.initializers.items() if n not in initializers}
        graph = dataclasses.replace(model.graph, initializers=kept)
        return self._make_runner(self._compile(dataclasses.replace(model, graph=graph)))

    @property
    def runners(self) -> list[Runner]:
        return [self.runner, *self._overridden.values()]

    def _make_jit(self, model: Model) -> Jit:
        from onnxjit.engine.jit import Jit
        from onnxjit.frontend.program.builder import build_program

        entries = self._options.config
        program = build_program(model, self._extensions, entries)
        # A user's functions cannot be sent to another process.
        if entries.is_on(config.IN_CHILD) and not program.is_extended:
            from onnxjit.engine.compile_process import ChildCompiler

            return Jit(program, ChildCompiler(model, self._settings, entries))
        from onnxjit.engine.compiling import RegionCompiler

        return Jit(program, RegionCompiler(program, self._settings))

    def _compile(self, model: Model) -> Engine:
        jit = self._make_jit(model)
        self._refuse_fallback(jit)
        engine = Engine(jit.outline, self._settings, lambda: jit)
        engine.compile_ahead()
        self._refuse_fallback(jit)
        if self.has_device and (nodes := _on_cpu(jit)):
            named = ", ".join(f'"{each.node}" ({each.op_type})' for each in nodes[:5])
            message = f"{len(nodes)} node(s) run on the CPU, such as {named}: see get_placement()"
            log(Severity.WARNING, message, self._options.log_severity_level, self._options.logid)
        return engine

    def _refuse_fallback(self, jit: Jit) -> None:
        if self._options.config.is_on(config.NO_FALLBACK) and (nodes := _on_cpu(jit)):
            node = nodes[0].node
            raise Fail(f'{config.NO_FALLBACK} is set, and node "{node}" would run on the CPU')

    def _make_runner(self, engine: Engine) -> Runner:
        keep_memory = self._options.enable_cpu_mem_arena
        return Runner(
            engine,
            self._settings.threads,
            self._workers,
            self.profiler,
            keep_memory=keep_memory,
            has_device=self.has_device,
        )


def _on_cpu(jit: Jit) -> list[Placement]:
    placements = jit.placements()
    return [x for x in placements if x.provider == CPU and x.mode in ("compiled", "host")]


def _settings(options: SessionOptions) -> Settings:
    threads = options.intra_op_num_threads
    if options.precision not in _PRECISIONS:
        raise InvalidArgument(f"precision is one of {_PRECISIONS}, not {options.precision!r}")
    threads = (
        min(threads, thread_pool.MAX_THREADS) if threads > 0 else thread_pool.available_cores()
    )
    return Settings(
        threads=threads,
        optimize=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        precision=options.precision,
    )


def open_storage(source: str | bytes, options: SessionOptions) -> Storage:
    return Storage(
        source,
        options.config.get("session.model_external_initializers_file_folder_path") or None,
        options.data_files,
        may_borrow=options.config.is_on("session.use_external_initializer_file_buffers_directly"),
    )


def _read(storage: Storage, options: SessionOptions) -> tuple[Model, ModelProto]:
    """Return the model, and its message without the weights."""
    from onnxjit.frontend.load import loader, reader, writer
    from onnxjit.frontend.load.tensors import TensorReader

    proto = loader.parse(storage)
    loader.fix_sizes(proto, options.sizes_by_name, options.sizes_by_denotation)
    if options.extra_outputs:
        loader.add_outputs(proto, options.extra_outputs)
    tensors = TensorReader(storage, options.initializers)
    model = reader.read_model(proto, tensors)
    if options.optimized_model_filepath:
        writer.save(proto, tensors, os.fspath(options.optimized_model_filepath))
    return model, proto


def _infer_signature(model: Model, proto: ModelProto, options: SessionOptions) -> Signature:
    from onnxjit.frontend.load.shape_inference import infer_outputs

    strict = options.config.is_on("session.strict_shape_type_inference")
    outputs = infer_outputs(proto, strict=strict)
    return dataclasses.replace(model.signature(), outputs=outputs)
