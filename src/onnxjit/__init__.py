"""An ONNX runtime that compiles models to machine code."""

from onnxjit import compat
from onnxjit.api.custom_ops import register_operator
from onnxjit.api.io_binding import IOBinding
from onnxjit.api.logs import set_default_logger_severity
from onnxjit.api.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from onnxjit.api.ort_noops import (
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_verbosity,
)
from onnxjit.api.ort_value import OrtValue
from onnxjit.api.providers import (
    get_all_providers,
    get_available_providers,
    get_device,
    register_provider,
    why_cuda_is_unavailable,
)
from onnxjit.api.session import InferenceSession, NodeArg
from onnxjit.base.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    OnnxJitError,
    RuntimeException,
)
from onnxjit.base.signature import ModelMetadata, ValueType
from onnxjit.frontend.extensions import Placement, Provider
from onnxjit.runtime.seeds import set_seed
from onnxjit.version import __version__, get_version_string

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotFound",
    "NotImplemented",
    "OnnxJitError",
    "OrtValue",
    "Placement",
    "Provider",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "ValueType",
    "__version__",
    "compat",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "register_operator",
    "register_provider",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "why_cuda_is_unavailable",
]
