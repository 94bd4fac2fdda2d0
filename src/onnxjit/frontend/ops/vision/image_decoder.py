"""Decodes image files with Pillow."""

from __future__ import annotations

import io

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidGraph, Unsupported
from onnxjit.base.interruptions import let_through
from onnxjit.frontend.registry import host_op

# Only the formats that the specification lists: Pillow hands some others to outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_CHANNELS = {"RGB": [0, 1, 2], "BGR": [2, 1, 0], "Grayscale": [0]}


@host_op("ImageDecoder", since=20)
class ImageDecoder:
    def __init__(self, *, pixel_format: str = "RGB") -> None:
        if pixel_format not in _CHANNELS:
            raise InvalidGraph(f'pixel_format is "{pixel_format}", not one of {list(_CHANNELS)}')
        try:
            from PIL import Image
        except ImportError:
            raise Unsupported('decoding images needs Pillow: install "onnxjit[images]"') from None
        self._pillow, self._channels = Image, _CHANNELS[pixel_format]

    def __call__(self, stream: Array) -> Array:
        if not isinstance(stream, np.ndarray) or stream.dtype != np.uint8:
            raise InvalidGraph("the input must be a tensor of uint8")
        try:
            pixels = self._decode(stream.tobytes())
        except Exception as error:
            let_through(error)
            # The specification asks for an empty result, and Pillow's errors have no common base.
            return np.empty((0, 0, len(self._channels)), np.uint8)
        return np.atleast_3d(pixels).take(self._channels, axis=2)

    def _decode(self, content: bytes) -> Array:
        with self._pillow.open(io.BytesIO(content), formats=_FORMATS) as file:
            # Pillow would clip 16-bit gray to 8 bits, where it scales 16-bit color.
            is_deep = file.mode.startswith("I")
            image = self._pillow.fromarray(np.uint8(np.asarray(file) >> 8)) if is_deep else file
            return np.asarray(image.convert("L" if len(self._channels) == 1 else "RGB"))
