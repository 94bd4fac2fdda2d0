"""The standard `onnx.backend` interface. The module itself serves as the backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnxjit import InferenceSession
from onnxjit.base.errors import InvalidArgument


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    """Accept a mapping, a list or tuple in the order of `names`, or the one input by itself."""
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InvalidArgument(f"expected the {len(names)} inputs {names}, and got {len(values)}")
    arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in values)
    return dict(zip(names, arrays, strict=True))


class BackendRep(base.BackendRep):
    """A model that is ready to run many times."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = [value.name for value in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the outputs, which take a position or a name. The one keyword is `run_options`."""
        return self._outputs(*self.session.run(None, _by_name(inputs, self._inputs), **kwargs))


class Backend(base.Backend):
    """onnxjit behind the interface that ONNX's own tests use."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Only "CPU" and "CPU:0" are supported."""
        return device in ("CPU", "CPU:0")

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load a `ModelProto`, its bytes or a path. `sess_options` and `providers` are passed on.

        Other keywords are allowed, since ONNX's test runner passes its tolerances here.
        """
        if not cls.supports_device(device):
            raise InvalidArgument(f'the device "{device}" is not supported; use "CPU"')
        options = kwargs.get("sess_options")
        return BackendRep(InferenceSession(model, options, providers=kwargs.get("providers")))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Load a model as `prepare` does, and run it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on tensors, at the opset `opset_version` or else the newest."""
        given = _by_name(inputs, [name for name in node.input if name])
        feeds = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, declared, results)
        version = kwargs.pop("opset_version", None) or _newest_opset(node.domain)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, feeds, device, **kwargs)


def _newest_opset(domain: str) -> int:
    if domain in ("", "ai.onnx"):
        return onnx.defs.onnx_opset_version()
    return onnx.defs.onnx_ml_opset_version() if domain == onnx.defs.ONNX_ML_DOMAIN else 1


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
