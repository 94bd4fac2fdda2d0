"""Functions that programs for onnxruntime call as they start, and that have no work to do here."""

from __future__ import annotations

from typing import Any


def disable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """No effect: libraries are loaded when they are needed."""


def set_default_logger_verbosity(level: int) -> None:
    """No effect: the verbose log has one level."""
