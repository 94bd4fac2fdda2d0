"""The errors that an operator raises, under their documented path. They are in `base.errors`."""

from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph, Unsupported

__all__ = ["Fail", "InvalidArgument", "InvalidGraph", "Unsupported"]
