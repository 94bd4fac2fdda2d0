"""Checks what a caller feeds against the model's declarations, and puts it in native form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from onnxjit.api.ort_value import OrtValue
from onnxjit.base import dtypes
from onnxjit.base.dtypes import Array, DType
from onnxjit.base.errors import InvalidArgument, Unsupported
from onnxjit.base.signature import Signature, ValueType
from onnxjit.runtime.devices import DeviceArray, on_host
from onnxjit.runtime.values import Map, in_native_form

_LITERALS = (list, tuple, int, float, complex, str, bytes, np.generic)


class _ExpectedArray(NamedTuple):
    """What an array must look like. Nothing matches for an input of unknown rank."""

    name: str
    descriptor: np.dtype[Any] | None
    rank: int
    pick_fixed: Callable[[Any], object]  # From a shape, the sizes of the axes that are fixed.
    fixed: object  # What that must give.

    @staticmethod
    def of(name: str, declared: ValueType) -> _ExpectedArray:
        if declared.kind != "tensor" or declared.dtype is None or declared.shape is None:
            return _ExpectedArray(name, None, 0, len, None)
        axes = [axis for axis, size in enumerate(declared.shape) if isinstance(size, int)]
        pick: Callable[[Any], object] = itemgetter(*axes) if axes else len
        return _ExpectedArray(
            name, declared.dtype.numpy, len(declared.shape), pick, pick(declared.shape)
        )


class FeedReader:
    def __init__(self, signature: Signature, *, has_device: bool = False) -> None:
        self._has_device = has_device
        self._inputs = [value.name for value in signature.inputs]
        self._required = [each.name for each in signature.inputs if each.type.kind != "optional"]
        self._types = {each.name: each.type for each in (*signature.inputs, *signature.overridable)}
        self._expected = [_ExpectedArray.of(each.name, each.type) for each in signature.inputs]

    def _is_ready(self, feed: dict[str, Any]) -> bool:
        """Whether each input is an array that is valid and in native form, as most are."""
        for name, descriptor, rank, pick_fixed, fixed in self._expected:
            x = feed.get(name)
            if type(x) is not np.ndarray or x.dtype is not descriptor or not x.flags.carray:
                return False
            if x.ndim != rank or pick_fixed(x.shape) != fixed:
                return False
            if descriptor is not None and descriptor.hasobject and not _holds_text(x):
                return False
        return len(feed) == len(self._expected)

    def select_fed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """None counts as not fed, which only an optional input may be."""
        if not hasattr(feed, "items"):
            raise TypeError(f"the feed must map input names to values; got {type(feed).__name__}")
        fed = {name: value for name, value in feed.items() if value is not None}
        if missing := [name for name in self._required if name not in fed]:
            raise ValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(fed)})."
            )
        return fed

    def read(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if type(feed) is dict and self._is_ready(feed):
            return feed.copy()
        fed = self.select_fed(feed)
        for name, value in fed.items():
            if name not in self._types:
                raise InvalidArgument(f"Invalid input name: {name}. The inputs are {self._inputs}")
            try:
                declared = self._types[name]
                if self._has_device and declared.kind == "tensor" and _is_on_device(value):
                    fed[name] = _check_on_device(value.value, declared)
                else:
                    fed[name] = convert(value, declared)
            except (InvalidArgument, Unsupported) as error:
                raise InvalidArgument(error.detail).within(f'input "{name}"') from None
            except RuntimeError as error:
                raise RuntimeError(f'input "{name}": {error}') from None
        return fed


def _is_on_device(value: Any) -> bool:
    return isinstance(value, OrtValue) and isinstance(value.value, DeviceArray)


def _check_on_device(array: DeviceArray, declared: ValueType) -> DeviceArray:
    _convert_tensor(np.empty(0, array.dtype), declared.dtype)
    if declared.shape is not None:
        _check_shape(array.shape, declared.shape)
    return array


def convert(value: Any, declared: ValueType) -> Any:
    if isinstance(value, OrtValue):
        value = on_host(value.value)
    element = declared.element or ValueType("unknown")
    match declared.kind:
        case "optional":
            return None if value is None else convert(value, element)
        case "seq":
            if not isinstance(value, list | tuple):
                raise _wrong_kind(value, declared, "a list")
            # The elements of a sequence need not have the declared shape.
            element = ValueType(element.kind, element.dtype, None, element.element)
            return [convert(each, element) for each in value]
        case "map":
            return _convert_map(value, declared)
        case "unknown" if isinstance(value, list):
            return [convert(each, declared) for each in value]
        case "unknown" if isinstance(value, dict):
            return value
    array = _convert_tensor(value, declared.dtype)
    if declared.shape is not None:
        _check_shape(array.shape, declared.shape)
    return array


def _convert_tensor(value: Any, dtype: DType | None) -> Array:
    if not isinstance(value, np.ndarray):
        value = _from_literal(value, dtype)
    if dtype is None or value.dtype is not dtype.numpy:
        found = dtypes.from_numpy(value.dtype)
        if dtype not in (None, found):
            raise InvalidArgument(
                f"Unexpected input data type. Actual: (tensor({found.name})) , "
                f"expected: (tensor({dtype.name}))"
            )
        dtype = found
    if dtype is dtypes.STRING and not (value.dtype.hasobject and _holds_text(value)):
        texts = np.fromiter(map(_as_text, value.flat), object, value.size)
        return texts.reshape(value.shape)
    flags = value.flags
    if type(value) is np.ndarray and value.dtype is dtype.numpy and flags.carray:
        return value
    return in_native_form(value)


def _holds_text(objects: Array) -> bool:
    try:
        # `startswith` raises for anything but `str`, much faster than a loop could check. An
        # offset past the end keeps it from stopping at an empty string, which would match.
        return not "".startswith(tuple(objects.ravel().tolist()), 1)
    except TypeError:
        return False


def _from_literal(value: Any, dtype: DType | None) -> Array:
    if not isinstance(value, _LITERALS):
        raise RuntimeError(f"expected an array or a list, and got {type(value).__name__}")
    try:
        return np.array(value, dtype.numpy if dtype else None)
    except (ValueError, TypeError, OverflowError) as error:
        raise RuntimeError(f"cannot make a tensor of {dtype} from this value: {error}") from None


def _as_text(element: Any) -> str:
    if isinstance(element, list | tuple | np.ndarray):
        raise RuntimeError("cannot make a tensor from lists of different lengths")
    try:
        return element.decode() if isinstance(element, bytes) else str(element)
    except UnicodeDecodeError:
        raise InvalidArgument(f"the string {bytes(element[:40])!r} is not UTF-8") from None


def _convert_map(value: Any, declared: ValueType) -> dict[Any, Any]:
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if not isinstance(value, Mapping):
        raise _wrong_kind(value, declared, "a dict")
    key_types = (str,) if declared.dtype is dtypes.STRING else (int, np.integer)
    for kind in set(map(type, value)):
        if not issubclass(kind, key_types):
            key = next(key for key in value if type(key) is kind)
            raise InvalidArgument(f"{declared} cannot have the key {key!r}")
    dtype = declared.element.dtype if declared.element else None
    values = _convert_tensor(list(value.values()), dtype)
    result = Map(zip(value, values.tolist(), strict=True))
    result.dtype = dtypes.from_numpy(values.dtype)
    return result


def _wrong_kind(value: Any, declared: ValueType, wanted: str) -> InvalidArgument:
    return InvalidArgument(f"{declared} is fed as {wanted}; got {type(value).__name__}")


def _check_shape(actual: tuple[int, ...], declared: tuple[int | str | None, ...]) -> None:
    if len(actual) != len(declared):
        if not declared and actual == (1,):
            return
        problem = f"Invalid rank. Got: {len(actual)} Expected: {len(declared)}"
    else:
        for axis, size in enumerate(declared):
            if isinstance(size, int) and size != actual[axis]:
                problem = (
                    f"Got invalid dimensions. Axis {axis} Got: {actual[axis]} Expected: {size}"
                )
                break
        else:
            return
    raise InvalidArgument(f"{problem} (the shape {list(actual)} does not fit {list(declared)})")
