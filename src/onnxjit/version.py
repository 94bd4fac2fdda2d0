"""The one place that records our version."""

__version__ = "0.1.0"


def get_version_string() -> str:
    """onnxjit's version, the same as `onnxjit.__version__`."""
    return __version__
