"""The declared types of a model's inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from onnxjit.base.dtypes import DType


@dataclass(frozen=True)
class ValueType:
    """`dtype` is the type of a tensor's elements or of a map's keys; `element` is what is held."""

    kind: Literal["tensor", "seq", "map", "optional", "unknown"]
    dtype: DType | None = None
    # None when even the rank is unknown. A size is fixed, named or unknown.
    shape: tuple[int | str | None, ...] | None = None
    element: ValueType | None = None

    def __str__(self) -> str:
        parts = [self.dtype.name if self.dtype else "", str(self.element or "")]
        return f"{self.kind}({','.join(filter(None, parts))})"


@dataclass(frozen=True)
class ValueInfo:
    name: str
    type: ValueType


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Signature:
    """All that the API shows of a model, as plain data."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    overridable: tuple[ValueInfo, ...]  # Initializers that a feed may replace.
    metadata: ModelMetadata
