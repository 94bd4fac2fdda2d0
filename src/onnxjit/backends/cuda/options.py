"""The provider's options, under onnxruntime's names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from onnxjit.base.errors import InvalidArgument

_LARGEST = (1 << 64) - 1
_CHOICES = {
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
}
_FLAGS = {"0": False, "1": True, "false": False, "true": True}
# These steer parts of onnxruntime that have no counterpart here.
_WITHOUT_EFFECT = (
    "cudnn_conv1d_pad_to_nc1d",
    "do_copy_in_default_stream",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "has_user_compute_stream",
    "sdpa_kernel",
    "tunable_op_enable",
    "tunable_op_max_tuning_duration_ms",
    "tunable_op_tuning_enable",
    "use_ep_level_unified_stream",
)
_ALLOCATORS = ("gpu_external_alloc", "gpu_external_empty_cache", "gpu_external_free")


@dataclass(frozen=True)
class Options:
    device_id: int = 0
    gpu_mem_limit: int = _LARGEST
    arena_extend_strategy: str = "kNextPowerOfTwo"
    cudnn_conv_algo_search: str = "EXHAUSTIVE"
    cudnn_conv_use_max_workspace: bool = True
    enable_cuda_graph: bool = True
    prefer_nhwc: bool = False
    use_tf32: bool = False
    user_compute_stream: int = 0

    @staticmethod
    def read(given: Mapping[str, str]) -> Options:
        defaults = {field.name: field.default for field in fields(Options)}
        for key, text in given.items():
            if key in _ALLOCATORS and text != "0":
                raise InvalidArgument(f"{key} is not supported: the provider allocates for itself")
            if key not in (*defaults, *_WITHOUT_EFFECT, *_ALLOCATORS):
                raise InvalidArgument(
                    f"unknown CUDA provider option {key!r:.80}; the options are {list(defaults)}"
                )
        chosen = defaults.keys() & given.keys()
        return Options(**{key: _read(key, given[key], defaults[key]) for key in chosen})

    def as_text(self) -> dict[str, str]:
        values = asdict(self).items()
        return {key: str(int(each) if isinstance(each, bool) else each) for key, each in values}


def _read(key: str, text: str, default: Any) -> Any:
    if key in _CHOICES:
        if text in _CHOICES[key]:
            return text
        wanted = f"one of {list(_CHOICES[key])}"
    elif isinstance(default, bool):
        if text.lower() in _FLAGS:
            return _FLAGS[text.lower()]
        wanted = "0 or 1"
    else:
        if re.fullmatch("[0-9]{1,20}", text) and int(text) <= _LARGEST:
            return int(text)
        wanted = "a whole number from 0 to 2^64 - 1"
    raise InvalidArgument(f"the CUDA provider option {key} must be {wanted}, not {text!r:.80}")
