"""Describes a model, even one that cannot be loaded."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnxjit.api import hub
from onnxjit.api.session import InferenceSession
from onnxjit.base.errors import OnnxJitError
from onnxjit.base.signature import ValueInfo, ValueType
from onnxjit.frontend.load import loader, reader, summary
from onnxjit.frontend.load.storage import Storage
from onnxjit.frontend.load.tensors import TensorReader
from onnxjit.tools import samples

__all__ = ["count_weight_bytes", "describe", "list_tensors"]

_LISTED_WEIGHTS = 5
_USUAL_REASON = "data sets its size, or it works on strings, containers or a random seed"


@contextlib.contextmanager
def _opened(model: str) -> Iterator[Storage]:
    try:
        with Storage(hub.local_path(model)) as storage:
            yield storage
    except OnnxJitError as error:
        raise error.within(model) from None


def list_tensors(model: str) -> dict[str, str]:
    """The names that `extra_outputs` can take, in the graph's order, each with its node."""
    with _opened(model) as storage:
        return summary.list_tensors(loader.parse(storage))


def count_weight_bytes(model: str) -> int:
    """The size of the model's weights, external data included."""
    with _opened(model) as storage:
        return sum(weight.bytes for weight in summary.list_weights(loader.parse(storage)))


def describe(model: str) -> dict[str, Any]:
    """Return plain data. Its "error" is None if the model loads."""
    with _opened(model) as storage:
        proto = loader.parse(storage)
        weights = summary.list_weights(proto)
        filled = {weight.name for weight in weights}
        inputs = [x for x in reader.read_values(proto.graph.input) if x.name not in filled]
        outputs = reader.read_values(proto.graph.output)
    bytes_by_type: Counter[str] = Counter()
    for weight in weights:
        bytes_by_type[weight.type] += weight.bytes
    description = {
        "model": model,
        "file_bytes": storage.size,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import},
        "metadata": {entry.key: entry.value for entry in proto.metadata_props},
        "inputs": _describe_values(inputs),
        "outputs": _describe_values(outputs),
        "operators": summary.count_operators(proto),
        "weights": {
            "count": len(weights),
            "bytes": bytes_by_type.total(),
            "bytes_by_type": dict(bytes_by_type),
            "largest": [dataclasses.asdict(weight) for weight in weights[:_LISTED_WEIGHTS]],
            "external_files": loader.external_locations(proto),
        },
        "error": None,
        "unsupported": [],
        "host": [],
        "batching": None,
    }
    try:
        return description | _describe_session(InferenceSession(model))
    except OnnxJitError as error:
        return description | {"error": error.detail, "unsupported": _find_unsupported(model)}


def _describe_values(values: Iterable[ValueInfo]) -> list[dict[str, Any]]:
    return [{"name": x.name, "type": str(x.type), "shape": x.type.shape} for x in values]


def _describe_session(session: InferenceSession) -> dict[str, Any]:
    _try_run(session)
    refusal = session.analyze_batching().refusal
    return {
        "outputs": _describe_values(ValueInfo(y.name, y.value_type) for y in session.get_outputs()),
        "host": [
            {
                "node": each.node,
                "operator": each.op_type,
                "reason": each.reason or _USUAL_REASON,
            }
            for each in session.get_placement()
            if each.mode == "host"
        ],
        "batching": {"possible": refusal is None, "reason": refusal},
    }


def _try_run(session: InferenceSession) -> None:
    """A run shows the nodes that turn out to need Python. Made-up inputs may well be refused."""
    random = np.random.default_rng(0)

    def make_up(declared: ValueType) -> Any:
        return samples.sample(declared, samples.sample_shape(declared, {}), random)

    with contextlib.suppress(OnnxJitError, MemoryError):
        session.run(None, {x.name: make_up(x.value_type) for x in session.get_inputs()})


def _find_unsupported(path: str) -> list[dict[str, Any]]:
    try:
        with _opened(path) as storage:
            model = reader.read_model(loader.parse(storage), TensorReader(storage))
    except OnnxJitError:
        return []
    return [
        {"operator": operator, "nodes": count, "reason": reason}
        for (operator, reason), count in summary.find_refusals(model).items()
    ]
