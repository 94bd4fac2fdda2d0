"""A loaded model, with what the server knows about it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from onnxjit import NodeArg, OnnxJitError, RunOptions, ValueType
from onnxjit.base.dtypes import STRING
from onnxjit.serve.errors import LegacyClientError
from onnxjit.serve.sessions_api.options import ModelOptions

_MAX_FEED_INFOS = 4096
_SHAPE = attrgetter("shape")
_WARM_SIZE, _MAX_WARM_ELEMENTS, _WARM_SECONDS = 64, 1 << 22, 10.0


@dataclass(slots=True)
class FeedInfo:
    """What is known of the feeds that have one set of shapes."""

    is_steady: bool = False  # Whatever their values, they take about as long.
    samples: int = 0  # The size of axis 0, or 0 if the feed cannot be merged with others.
    sample_shapes: tuple[tuple[int, ...], ...] = ()
    input_bytes: int = 0
    seconds: float = math.inf  # What the latest run took, if they are steady.


class ServedModel:
    def __init__(self, name: str, version: str, source: str | bytes, options: ModelOptions) -> None:
        """Compile the model and run it once. This takes long, so it is for a loading thread."""
        self.name, self.version, self.options = name, version, options
        self.is_upload = isinstance(source, bytes)
        self.session = options.create_session(source)
        self.inputs = _types(self.session.get_inputs(), "input_shape", options.input_shapes)
        self.outputs = _types(self.session.get_outputs(), "output_shape", options.output_shapes)
        self.overridable = {
            value.name: value.value_type for value in self.session.get_overridable_initializers()
        }
        self.batching = self.session.analyze_batching()
        self._takes_tensors = all(each.kind == "tensor" for each in self.inputs.values())
        self._feed_infos: dict[tuple[tuple[int, ...], ...], FeedInfo] = {}
        self._compilations = 0
        self._warm_up()
        self.created_at = int(time.time())
        self.last_executed_at = 0.0
        self.execution_count = 0
        self.busy_seconds = 0.0  # Its share of the workers so far.

    def count_execution(self) -> None:
        self.execution_count += 1
        self.last_executed_at = time.time()

    def feed_info(self, feed: Mapping[str, Any]) -> FeedInfo:
        """`feed` has its inputs in the model's order."""
        if not self._takes_tensors or len(feed) != len(self.inputs):
            return FeedInfo()
        shapes = tuple(map(_SHAPE, feed.values()))
        info = self._feed_infos.get(shapes)
        if info is None:
            if len(self._feed_infos) == _MAX_FEED_INFOS:
                del self._feed_infos[next(iter(self._feed_infos))]
            named = dict(zip(feed, shapes, strict=True))
            info = self._feed_infos[shapes] = FeedInfo(self.batching.is_steady(named))
            if self.batching.admits(named):
                info.samples = shapes[0][0]
                info.sample_shapes = tuple(shape[1:] for shape in shapes)
                info.input_bytes = sum(array.nbytes for array in feed.values())
        return info

    def record_speed(self, info: FeedInfo, seconds: float) -> None:
        self.forget_old_speeds()
        if info.is_steady:
            info.seconds = seconds

    def forget_old_speeds(self) -> None:
        if self._compilations != self.session.compilation_count:
            # The new code may have displaced the code that was timed.
            self._compilations = self.session.compilation_count
            for each in self._feed_infos.values():
                each.seconds = math.inf

    def _warm_up(self) -> None:
        """Run on zeros, to compile what remains and to touch the weights. The model may refuse."""
        options = RunOptions()
        timer = threading.Timer(_WARM_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            for samples in (1, 2) if self.batching.samples_are_independent else (1,):
                feed = {x.name: _zeros(x.value_type, samples) for x in self.session.get_inputs()}
                if all(array is not None for array in feed.values()):
                    with contextlib.suppress(OnnxJitError, MemoryError):
                        self.session.run(None, feed, options)
        finally:
            timer.cancel()


def _zeros(declared: ValueType, samples: int) -> Any:
    if declared.kind != "tensor" or declared.dtype is None or declared.shape is None:
        return None
    defaults = chain([samples], repeat(_WARM_SIZE))
    shape = [
        size if isinstance(size, int) else default
        for size, default in zip(declared.shape, defaults, strict=False)
    ]
    if math.prod(shape) > _MAX_WARM_ELEMENTS:
        return None
    return (
        np.full(shape, "", object)
        if declared.dtype is STRING
        else np.zeros(shape, declared.dtype.numpy)
    )


def _types(
    values: Sequence[NodeArg], option: str, shapes: Mapping[str, list[int]]
) -> dict[str, ValueType]:
    types = {value.name: value.value_type for value in values}
    for name in shapes.keys() & types.keys():
        if len(shapes[name]) != len(types[name].shape or ()):
            raise LegacyClientError(
                f"{option} override size mismatch: {shapes[name]} for {name}, "
                f"which is {type_string(types[name])}"
            )
        if shapes[name]:
            shape = tuple(size if size >= 0 else None for size in shapes[name])
            types[name] = dataclasses.replace(types[name], shape=shape)
    return types


def sizes_of(declared: ValueType) -> list[int]:
    """The declared shape, with -1 for a size that is not fixed."""
    return [size if isinstance(size, int) else -1 for size in declared.shape or ()]


def type_string(declared: ValueType) -> str:
    """Such as `float32[-1,3]` or `seq(map(int64,float32[]))`."""
    element = declared.dtype.server_name if declared.dtype else ""
    if declared.kind in ("tensor", "unknown"):
        return f"{element or 'unknown'}[{','.join(map(str, sizes_of(declared)))}]"
    held = type_string(declared.element or ValueType("unknown"))
    return f"{declared.kind}({element},{held})" if element else f"{declared.kind}({held})"
