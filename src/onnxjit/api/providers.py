"""The devices that can run a model, under onnxruntime's names."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxjit.frontend.extensions import CPU, CUDA, Provider

if TYPE_CHECKING:
    from onnxjit.api.options import SessionOptions

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any]]

_REGISTERED: dict[str, Provider] = {}
# Clients choose whatever is listed. Set this once `python -m benchmarks.gpu` has passed on a GPU.
CUDA_HAS_PASSED_ON_HARDWARE = False


def register_provider(provider: Provider) -> None:
    """Make a provider available under its name, to the sessions that list it.

    It replaces an earlier one of that name. Taking the CPU's name raises `ValueError`.
    """
    if provider.name == CPU:
        raise ValueError(f"{CPU} cannot be replaced")
    _REGISTERED[provider.name] = provider


def configured(chosen: Mapping[str, Mapping[str, str]], options: SessionOptions) -> list[Provider]:
    """The providers that `choose` put before the CPU."""
    return [
        _REGISTERED[name].configure(each) if name in _REGISTERED else _make_cuda(each, options)
        for name, each in chosen.items()
        if name != CPU
    ]


def _make_cuda(given: Mapping[str, str], options: SessionOptions) -> Provider:
    from onnxjit.api import config
    from onnxjit.api.options import GraphOptimizationLevel
    from onnxjit.backends.cuda.options import Options
    from onnxjit.backends.cuda.provider import CudaProvider

    return CudaProvider(
        Options.read(given),
        optimize=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        deterministic=options.use_deterministic_compute,
        strict=config.NO_FALLBACK if options.config.is_on(config.NO_FALLBACK) else None,
    )


def why_cuda_is_unavailable() -> str | None:
    """What this machine lacks for CUDAExecutionProvider, or None if a session can ask for it."""
    from onnxjit.backends.cuda.availability import unavailable_reason

    error = None if CUDA in _REGISTERED else unavailable_reason()
    return error.detail if error else None


def get_available_providers() -> list[str]:
    """The registered providers, and then the CPU's.

    CUDA's is not listed, though a session can ask for it: see `why_cuda_is_unavailable`.
    """
    has_cuda = CUDA_HAS_PASSED_ON_HARDWARE and not why_cuda_is_unavailable()
    built_in = [CUDA, CPU] if has_cuda else [CPU]
    return list(dict.fromkeys([*_REGISTERED, *built_in]))


def get_all_providers() -> list[str]:
    """The same as `get_available_providers`."""
    return get_available_providers()


def get_device() -> str:
    """ "GPU" if `get_available_providers` lists CUDA's provider, and otherwise "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose(
    providers: Providers | None, options: ProviderOptions | None
) -> dict[str, dict[str, str]]:
    """Return the providers to use, in order, with the options that each has taken up."""
    requested = _requested(providers or (), options)
    chosen = {}
    for name, settings in requested.items():
        texts = {key: str(value) for key, value in settings.items()}
        if name == CUDA and name not in _REGISTERED:
            if CPU not in chosen and (taken := _take_cuda(texts, is_alone=len(requested) == 1)):
                chosen[name] = taken
        elif name not in (CPU, *_REGISTERED):
            _warn_unavailable(name)
        elif CPU not in chosen:  # The CPU runs every operator, and leaves nothing for later ones.
            chosen[name] = texts
    return {**chosen, CPU: {}}


def _take_cuda(given: Mapping[str, str], *, is_alone: bool) -> dict[str, str] | None:
    """Whoever has installed the extra and lists nothing else wants a GPU or an error."""
    from onnxjit.backends.cuda.availability import unavailable_reason
    from onnxjit.backends.cuda.device.driver import NotInstalled
    from onnxjit.backends.cuda.options import Options

    error = unavailable_reason()
    if error is None:
        return {**given, **Options.read(given).as_text()}
    if is_alone and not isinstance(error, NotInstalled):
        raise type(error)(f"{CUDA} cannot run, and no other provider is listed: {error.detail}")
    _warn_unavailable(CUDA, f". It cannot run: {error.detail}", extra_frames=1)
    return None


def _warn_unavailable(name: str, cause: str = "", extra_frames: int = 0) -> None:
    warnings.warn(
        f"Specified provider '{name}' is not in available provider names. "
        f"Available providers: '{', '.join(get_available_providers())}'{cause}",
        stacklevel=4 + extra_frames,
    )


def _requested(
    providers: Providers, options: ProviderOptions | None
) -> dict[str, Mapping[str, Any]]:
    if isinstance(providers, str):
        providers = [providers]
    if options and len(options) != len(providers):
        raise ValueError(f"{len(providers)} providers were given with {len(options)} option sets")
    requested = {}
    for number, entry in enumerate(providers):
        match entry:
            case str():
                requested[entry] = options[number] if options else {}
            case (str() as name, Mapping() as settings):
                requested[name] = settings
            case _:
                raise ValueError(f"a provider is a name or a (name, options) pair, not {entry!r}")
    return requested
