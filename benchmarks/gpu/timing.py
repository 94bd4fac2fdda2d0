"""Times each model beside ONNX Runtime's CUDA provider or, where that is absent, PyTorch.

Both sides compute in float32 without TF32, with their input and output on the GPU, and wait for
each result.
"""

import os
import sys
from contextlib import suppress
from functools import partial

import numpy as np

import onnxjit
from benchmarks.gpu.models import MODELS, Graph, Torch
from onnxjit.tools import comparison
from onnxjit.tools.timing import take_turns, time_calls

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
CUDA = "CUDAExecutionProvider"
_ROUNDS, _SECONDS_A_ROUND, _WARMING_CALLS = 5, 0.2, 5
# Of each element's scale. The peer's cuDNN may choose FFT or Winograd convolutions.
_TOLERANCE = 1e-3


def bound(runtime, session):
    """A runtime takes an input, and gives a call and a function that reads its result."""

    def prepare(x):
        binding, name = session.io_binding(), session.get_outputs()[0].name
        shape = session.run(None, {"x": x})[0].shape
        source = runtime.OrtValue.ortvalue_from_numpy(x, "cuda", 0)
        result = runtime.OrtValue.ortvalue_from_shape_and_type(list(shape), np.float32, "cuda", 0)
        binding.bind_ortvalue_input("x", source)
        binding.bind_ortvalue_output(name, result)
        return lambda held=source: session.run_with_iobinding(binding), result.numpy

    return prepare


def ours(proto):
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return bound(onnxjit, onnxjit.InferenceSession(proto, options, [CUDA]))


def pytorch(model, device="cuda"):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    forward = Torch(device).build(model)

    def prepare(x):
        x = torch.from_numpy(x).to(device)

        @torch.inference_mode()
        def call():
            y = forward(x)
            getattr(torch, device).synchronize()
            return y

        return call, lambda: call().cpu().numpy()

    return f"PyTorch {torch.__version__}", prepare


def peer(model, proto):
    with suppress(ImportError):
        import onnxruntime

        if CUDA in onnxruntime.get_available_providers():
            providers = [(CUDA, {"use_tf32": "0"})]
            session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=providers)
            if CUDA in session.get_providers():
                return f"ONNX Runtime {onnxruntime.__version__}", bound(onnxruntime, session)
    return pytorch(model)


def medians(calls):
    """Milliseconds. The runtimes take turns, so that the GPU's clock treats them alike."""
    turns = {n: partial(time_calls, call, _SECONDS_A_ROUND) for n, call in enumerate(calls)}
    rounds = list(take_turns(turns, _ROUNDS))
    return [1000 * np.median(np.concatenate([times[n] for times in rounds])) for n in turns]


def compare(name, model):
    """Print a row for each batch. Returns whether the results agree, whatever the speed."""
    proto = Graph().build(model)
    (peer_name, theirs), mine, agree = peer(model, proto), ours(proto), True
    for batch, target in ((1, 2), (model.large_batch, 1)):
        x = np.random.default_rng(1).standard_normal((batch, *model.shape), np.float32)
        calls, readers = zip(mine(x), theirs(x), strict=True)
        for call in calls * _WARMING_CALLS:
            call()
        got, expected = (read() for read in readers)
        difference = comparison.compare(got, expected, _TOLERANCE)
        agree &= difference.problem is None
        own, other = medians(calls)
        verdict = "met" if other / own >= target else "missed"
        print(
            f"| {name} | {batch} | {own:.3f} | {peer_name} | {other:.3f} | {other / own:.2f} "
            f"| {target}, {verdict} | {difference.error:.1e} |",
            flush=True,
        )
    return agree


def main():
    print("| Model | Batch | onnxjit, ms | Peer | Peer, ms | Speed-up | Target | Difference |")
    print("|---" * 8 + "|")
    agreements = [compare(name, model) for name, model in MODELS.items()]
    sys.exit(0 if all(agreements) else f"some results differ by more than {_TOLERANCE}")


if __name__ == "__main__":
    main()
