"""Binds a session's inputs and outputs to memory that the caller keeps."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from onnxjit.api.ort_value import OrtValue, cuda_array, is_cuda, numeric_type
from onnxjit.runtime.devices import Destination, DeviceArray, on_host

if TYPE_CHECKING:
    from onnxjit.api.options import RunOptions
    from onnxjit.frontend.extensions import DeviceProvider


class _Session(Protocol):
    """What a binding needs of an `InferenceSession`."""

    _devices: list[DeviceProvider]

    def get_inputs(self) -> Sequence[Any]: ...

    def get_outputs(self) -> Sequence[Any]: ...

    def get_overridable_initializers(self) -> Sequence[Any]: ...

    def _run_into(
        self,
        destinations: Mapping[str, Destination],
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
    ) -> list[Any]: ...


class IOBinding:
    """A session's inputs and outputs, tied to memory that the caller keeps.

    Bound memory is read and written by `InferenceSession.run_with_iobinding`, and must stay valid
    until that returns. An output may share its buffer with an input. Binding a name again replaces
    what it had, and a name that the model lacks raises `RuntimeError`.
    """

    def __init__(self, session: _Session) -> None:
        """The same as `session.io_binding()`."""
        self._session = session
        fed = [*session.get_inputs(), *session.get_overridable_initializers()]
        self._input_names = [value.name for value in fed]
        self._output_names = [value.name for value in session.get_outputs()]
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}  # None where each run allocates.
        self._results: dict[str, OrtValue] = {}
        self._devices: dict[str, int] = {}  # Of the outputs that each run allocates on a GPU.

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Bind anything that `run` takes as an input. Each run reads and checks it anew."""
        _check_name("input", name, self._input_names)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind a value on the host or on a GPU. Each run reads what it then holds."""
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind the C-contiguous memory at the address `buffer_ptr`, on "cpu" or "cuda".

        `element_type` is a NumPy type or an ONNX type number, of at least 8 bits.
        """
        device = device_id if is_cuda(device_type) else None
        self.bind_cpu_input(name, OrtValue(_array_at(buffer_ptr, element_type, shape, device)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        """Write an output into `ortvalue`, which must have exactly its type and shape.

        With None, each run allocates the output on the host.
        """
        _check_name("output", name, self._output_names)
        self._buffers[name] = ortvalue
        self._results.pop(name, None)
        self._devices.pop(name, None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output on "cpu" or "cuda". Without `buffer_ptr`, each run allocates it.

        With that address, the output is written there as C-contiguous memory. `element_type` and
        `shape` are then required, and must be exactly the result's.
        """
        device = device_id if is_cuda(device_type) else None
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
            if device is not None:
                self._devices[name] = device
        elif element_type is None or shape is None:
            raise ValueError("a buffer needs both `element_type` and `shape`")
        else:
            buffer = _array_at(buffer_ptr, element_type, shape, device)
            self.bind_ortvalue_output(name, OrtValue(buffer))

    def get_outputs(self) -> list[OrtValue]:
        """The outputs in the order of binding. One that a run allocates is empty until then."""
        return [
            buffer or self._results.get(name, OrtValue(None))
            for name, buffer in self._buffers.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Like `get_outputs`, but each tensor is copied into a new NumPy array."""
        return [
            np.array(on_host(each.value)) if each.is_tensor() else each.value
            for each in self.get_outputs()
        ]

    def clear_binding_inputs(self) -> None:
        """Forget every bound input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forget every bound output, and the results of the last run."""
        self._buffers.clear()
        self._results.clear()
        self._devices.clear()

    def synchronize_inputs(self) -> None:
        """Wait for every stream of the session's GPU, and of each that holds an input."""
        self._synchronize(self._inputs.values())

    def synchronize_outputs(self) -> None:
        """Wait for every stream of the session's GPU, and of each that holds an output.

        A run itself has finished when it returns.
        """
        self._synchronize(self.get_outputs())

    def _synchronize(self, bound: Iterable[Any]) -> None:
        values = (each.value for each in bound if isinstance(each, OrtValue))
        arrays = {x.device_id: x for x in values if isinstance(x, DeviceArray)}
        for provider in self._session._devices:
            provider.synchronize()
        for array in arrays.values():
            array.synchronize()

    def _run(self, session: _Session, options: RunOptions | None) -> None:
        if not self._buffers:
            raise RuntimeError("no output is bound")
        targets = {name: buffer for name, buffer in self._buffers.items() if buffer}
        destinations = {name: self._destination(name) for name in self._buffers}
        computed = session._run_into(destinations, self._inputs, options)
        results = dict(zip(destinations, computed, strict=True))
        for name, target in targets.items():
            result = results[name]
            result = results[name] = (
                result if isinstance(result, DeviceArray) else np.asarray(result)
            )
            if (result.dtype, list(result.shape)) != (target.value.dtype, target.shape()):
                raise RuntimeError(
                    f'the output "{name}" is {result.dtype}{list(result.shape)}, and its buffer '
                    f"is {target.value.dtype}{target.shape()}"
                )
        # Written only now, so that an output may share its buffer with an input.
        for name, target in targets.items():
            if (result := results.pop(name)) is not target.value:
                target.update_inplace(OrtValue(result))
        self._results = {name: self._placed(name, result) for name, result in results.items()}

    def _destination(self, name: str) -> Destination:
        """A GPU writes straight into a buffer that nothing else of this run lies in."""
        buffer = self._buffers[name]
        if buffer is None or not isinstance(buffer.value, DeviceArray):
            return "device" if name in self._devices else "host"
        others = [*self._inputs.values(), *(x for n, x in self._buffers.items() if n != name)]
        is_shared = any(isinstance(x, OrtValue) and buffer.value.overlaps(x.value) for x in others)
        return "device" if is_shared else buffer.value

    def _placed(self, name: str, result: Any) -> OrtValue:
        device = self._devices.get(name)
        if device is None or (isinstance(result, DeviceArray) and result.device_id == device):
            return OrtValue(result)
        return OrtValue.ortvalue_from_numpy(on_host(result), "cuda", device)


def _check_name(role: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise RuntimeError(f'the model has no {role} "{name}"; its {role}s are {known}')


def _array_at(address: int, element_type: Any, shape: Sequence[int], device: int | None) -> Any:
    dtype, shape = numeric_type(element_type), tuple(map(int, shape))
    if dtype.bits < 8:
        raise RuntimeError(f"a raw buffer cannot hold {dtype}; bind an array of that type")
    if min(shape, default=0) < 0:
        raise RuntimeError(f"no buffer can have the shape {list(shape)}")
    if device is not None:
        return cuda_array().at(device, address, shape, dtype.numpy)
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if not address:
        raise RuntimeError(f"the buffer of the shape {list(shape)} has a null address")
    buffer = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(buffer), dtype.numpy).reshape(shape)
