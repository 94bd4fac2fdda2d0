"""Loads a model and runs it."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnxjit.api.feeds import FeedReader
from onnxjit.api.io_binding import IOBinding
from onnxjit.api.options import RunOptions, SessionOptions
from onnxjit.api.ort_value import OrtValue
from onnxjit.api.providers import ProviderOptions, Providers, choose, configured
from onnxjit.base import forking
from onnxjit.base.errors import InvalidArgument, InvalidProtobuf, OnnxJitError
from onnxjit.base.interruptions import let_through, rescuing
from onnxjit.base.signature import ModelMetadata, ValueInfo, ValueType
from onnxjit.frontend.extensions import DeviceProvider, Placement

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxjit.api.background import Callback
    from onnxjit.api.profiling import Event
    from onnxjit.passes.analysis.call_merging import Batching
    from onnxjit.runtime.devices import Destination


@dataclass(frozen=True)
class NodeArg:
    """An input or output of a model, as the model declares it."""

    name: str
    """The name by which a feed or a list of outputs refers to it."""
    value_type: ValueType
    """The declared type, in a form that programs can take apart."""

    @property
    def type(self) -> str:
        """Such as `tensor(float)` or `seq(map(int64,tensor(float)))`."""
        return str(self.value_type)

    @property
    def shape(self) -> list[int | str | None]:
        """Fixed, named and unknown sizes. Empty for scalars, unknown ranks and non-tensors."""
        return list(self.value_type.shape or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class InferenceSession:
    """A compiled model. Any number of threads may run it at once.

    A session pickles without its code: the copy loads the model again, from its absolute path or
    its bytes.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str] | ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **ignored: Any,
    ) -> None:
        """Load and compile a model, or take its code from the disk cache.

        `path_or_bytes` is a path, an `hf://` address, a serialised model or a `ModelProto`.
        `sess_options` is read once, now. `providers` lists names or `(name, options)` pairs, best
        first, and `provider_options` may give the options as a list of the same length instead. The
        CPU takes whatever the others leave. Other keywords are ignored.

        Raises `NoSuchFile` or `InvalidProtobuf` if the file is no model, `InvalidGraph` if the
        model breaks the specification, and `NotImplemented` if onnxjit lacks something that it
        uses.
        """
        # Not at the top of the module, so that `import onnxjit` does not load LLVM.
        with forking.postponed():
            from onnxjit.api import hub, loading

        source = _as_source(path_or_bytes)
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"expected onnxjit's SessionOptions, and got {type(sess_options)}")
        # Published clients read `_model_path`, `_model_bytes`, `_sess_options` and `_providers`.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = sess_options or SessionOptions()
        self._provider_options = choose(providers, provider_options)
        self._providers = list(self._provider_options)
        options = self._sess_options.snapshot()
        try:
            local = hub.local_path(source) if isinstance(source, str) else source
            back_ends = configured(self._provider_options, options)
            with rescuing():
                self._loaded = loading.LoadedModel(local, options, back_ends)
        except OnnxJitError as error:
            let_through(error)
            raise (error.within(source) if isinstance(source, str) else error) from None
        is_file = isinstance(source, str) and local == source
        self._recipe = os.path.abspath(source) if is_file else source, options
        self._devices = [each for each in back_ends if isinstance(each, DeviceProvider)]
        signature = self._loaded.signature
        self._feed_reader = FeedReader(signature, has_device=self._loaded.has_device)
        self._try_fast_path = self._loaded.runner.try_shortcut
        self._output_numbers = {value.name: n for n, value in enumerate(signature.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them for None, in memory that the caller owns.

        `input_feed` maps names to values. An array must have exactly the declared element type;
        lists and scalars are converted. Compiled code runs without the GIL. A call may compile
        first, if no code so far serves its inputs.

        Raises `ValueError` if a required input is missing, `InvalidArgument` for a wrong name,
        type, rank or size, and `Fail` if shapes do not fit together or the run is stopped.
        """
        wanted = self._look_up_outputs(output_names) if output_names else None
        results = self._try_fast_path(input_feed) if run_options is None else None
        if results is None:
            for device in self._devices:
                device.wait_for_caller()
            feed = self._feed_reader.read(input_feed)
            results = self._loaded.runner_for(feed.keys()).run(feed, run_options)
        return results if wanted is None else [results[number] for number in wanted]

    def _run_into(
        self,
        destinations: Mapping[str, Destination],
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
    ) -> list[Any]:
        """Like `run`, but a result that a GPU computes may stay there."""
        numbers = self._look_up_outputs(list(destinations))
        if not self._devices:
            return self.run(list(destinations), input_feed, run_options)
        for device in self._devices:
            device.wait_for_caller()
        feed = self._feed_reader.read(input_feed)
        by_number = dict(zip(numbers, destinations.values(), strict=True))
        results = self._loaded.runner_for(feed.keys()).run(feed, run_options, by_number)
        return [results[number] for number in numbers]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but each result is wrapped in an `OrtValue`, in host memory."""
        return [OrtValue(y) for y in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error_text)`.

        The text is empty on success. The fed arrays must not change until then.
        """
        from onnxjit.api import background

        feed = self._feed_reader.select_fed(input_feed)
        background.submit(lambda: self.run(output_names, feed, run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        """Return a new, empty binding of this session's inputs and outputs."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run on the bound inputs, and fill the bound outputs before returning.

        Any failure is a `RuntimeError`, as it is in onnxruntime.
        """
        try:
            iobinding._run(self, run_options)
        except (OnnxJitError, ValueError) as error:
            let_through(error)
            raise RuntimeError(f"Error in execution: {error}") from error

    def _look_up_outputs(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"output names come in a list, such as [{names!r}]")
        try:
            return [self._output_numbers[name] for name in names]
        except KeyError as error:
            raise InvalidArgument(
                f"Invalid output name: {error.args[0]}. "
                f"The outputs are {list(self._output_numbers)}"
            ) from None

    @property
    def compilation_count(self) -> int:
        """How many times this session has compiled a part of its model."""
        return sum(runner.engine.compilations for runner in self._loaded.runners)

    def analyze_batching(self) -> Batching:
        """Try to prove that the samples along axis 0 are independent, so calls can be merged.

        The result's `refusal` is None if they are, and otherwise says why they may not be.
        """
        from onnxjit.passes.analysis.call_merging import analyze_batching

        return analyze_batching(self._loaded.runner.engine.jit.program)

    @property
    def plan_count(self) -> int:
        """How many compiled plans this session holds, those from the disk cache included."""
        engines = (runner.engine for runner in self._loaded.runners)
        return sum(engine.plan_count for engine in engines)

    @property
    def cache_key(self) -> str | None:
        """The name of this model's entry in the disk cache, if it has one."""
        return self._loaded.cache_key

    def get_placement(self) -> list[Placement]:
        """Where each node runs, and why. The first calls may move some to the host."""
        return self._loaded.runner.engine.jit.placements()

    def get_profile(self) -> list[Event]:
        """What `enable_profiling` has recorded so far."""
        return list(self._loaded.profiler.events) if self._loaded.profiler else []

    def end_profiling(self) -> str:
        """Stop recording, and write a Chrome trace. Returns its path, or "" if profiling is off."""
        profiler = self._loaded.profiler
        return profiler.finish() if profiler and profiler.active else ""

    def get_profiling_start_time_ns(self) -> int:
        """When recording began, in nanoseconds since the epoch, or 0 if profiling is off."""
        return self._loaded.profiler.start_time if self._loaded.profiler else 0

    def get_inputs(self) -> list[NodeArg]:
        """The model's inputs in their declared order, except those that have an initializer."""
        return _describe(self._loaded.signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The model's outputs and then any `extra_outputs`, in the order that `run` returns."""
        return _describe(self._loaded.signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that a feed may replace. The first call that does so compiles again."""
        return _describe(self._loaded.signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """A copy of the model's producer, descriptions, version and custom metadata."""
        return copy.deepcopy(self._loaded.signature.metadata)

    def get_session_options(self) -> SessionOptions:
        """The options that the session was given. Changing them no longer affects it."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The providers that are really in use, best first. The CPU's is always the last."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """A copy of the options of each provider in use, by its name, with values as strings."""
        return copy.deepcopy(self._provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Choose providers as the constructor does, and load the model again if they change.

        If that load fails, the session stays as it was.
        """
        chosen = choose(providers, provider_options)
        if list(chosen.items()) != list(self._provider_options.items()):
            loaded = InferenceSession(*self._recipe, list(chosen.items()))
            names = (*_REBUILT, "_providers", "_provider_options", "_output_numbers")
            vars(self).update({name: getattr(loaded, name) for name in names})

    def disable_fallback(self) -> None:
        """No effect: a failed run is never retried on another provider."""

    def enable_fallback(self) -> None:
        """No effect: a failed run is never retried on another provider."""

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code is left out: a copy loads the model again, from its path or its bytes."""
        return {name: value for name, value in vars(self).items() if name not in _REBUILT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        source, options = state["_recipe"]
        InferenceSession.__init__(self, source, options, list(state["_provider_options"].items()))
        vars(self).update(state)


_REBUILT = ("_loaded", "_devices", "_feed_reader", "_try_fast_path")


def model_paths(session: InferenceSession) -> list[str]:
    """The files that a session was read from: the model's own, and those of its external data."""
    return session._loaded.paths


def _as_source(model: Any) -> str | bytes:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    if isinstance(model, bytes):
        return model
    if type(model).__name__ == "ModelProto":
        try:
            return model.SerializeToString()
        except Exception as error:  # The class depends on protobuf's implementation.
            let_through(error)
            raise InvalidProtobuf(
                f"cannot serialise the model ({error}): past 2 GB, save it with external data "
                "and pass the path"
            ) from None
    raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")


def _describe(values: Sequence[ValueInfo]) -> list[NodeArg]:
    return [NodeArg(value.name, value.type) for value in values]
