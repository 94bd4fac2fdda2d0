"""Saves a parsed model, together with the weights that were left in storage."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

import onnx
from onnx import numpy_helper

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import Fail
from onnxjit.base.file_replacement import replace
from onnxjit.frontend.load import loader, wire
from onnxjit.frontend.load.tensors import TensorReader

# Protobuf cannot write 2 GiB. Weights beyond this go to a second file.
MAX_INLINE_BYTES = 1 << 30


def save(proto: onnx.ModelProto, tensors: TensorReader, path: str) -> None:
    model = onnx.ModelProto()
    model.CopyFrom(proto)
    for tensor in model.graph.initializer:
        if tensor.name in tensors.supplied:
            tensor.CopyFrom(numpy_helper.from_array(tensors.read_initializer(tensor), tensor.name))
    try:
        # The old files are replaced last, since they may be the ones that are being read.
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path) or os.curdir) as folder:
            draft = Path(folder, os.path.basename(path))
            _bring_in_weights(model, tensors, draft.with_name(f"{draft.name}.data"))
            draft.write_bytes(model.SerializeToString())
            for file in Path(folder).iterdir():
                replace(file, Path(path).with_name(file.name))
    except OSError as error:
        raise Fail(f'cannot write the model to "{path}": {error.strerror}') from None


def _bring_in_weights(model: onnx.ModelProto, tensors: TensorReader, overflow: Path) -> None:
    room, file = MAX_INLINE_BYTES, None
    with contextlib.ExitStack() as opened:
        for tensor in loader.external_tensors(model):
            data = tensors.read_bytes(tensor)
            if data.size <= room:
                room -= data.size
                tensor.raw_data = data.tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
            else:
                file = file or opened.enter_context(overflow.open("wb"))
                wire.point_to(tensor, overflow.name, file.tell(), data.size)
                file.write(data.data)


def serialize_tensor(name: str, array: Array) -> bytes:
    return numpy_helper.from_array(array, name).SerializeToString()
