"""Work that the caller has left on a stream is done before a run reads its inputs."""

import numpy as np
import pytest

from onnxjit import InferenceSession, OrtValue
from onnxjit.backends.cuda.device import driver
from tests.cuda.support import CPU, CUDA
from tests.support import parse

FRESH = np.int64([3, 2])
# The input is read by a kernel, by a guard, and by an operator on the host.
READERS = {
    "y = Neg(x)": [-3, -2],
    "y = Expand(one, x)": [[1, 1]] * 3,
    "y = Unique(x)": [2, 3],
}


@pytest.fixture
def stream(emulated):
    """One that the default stream does not wait for, like those of PyTorch."""
    with driver.device(0):
        handle = int(driver.call("cuStreamCreate", 1))
    yield handle
    with driver.device(0):
        driver.call("cuStreamSynchronize", handle)
        driver.call("cuStreamDestroy", handle)


@pytest.fixture(params=READERS)
def reader(request):
    model = parse(f"g (int64[2] x) => (y) {{ {request.param} }}", one=np.int64(1))
    return model, READERS[request.param]


def filled_later(stream):
    value = OrtValue.ortvalue_from_numpy(np.int64([1, 1]), "cuda")
    with driver.device(0):
        driver.call("cuMemcpyHtoDAsync", value.data_ptr(), FRESH.ctypes.data, FRESH.nbytes, stream)
    return value


class Producer:
    """As the protocol says, it orders its work before the stream that the consumer names."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        return filled_later(stream).to_dlpack()


@pytest.mark.parametrize("provider", [CUDA, CPU])
def test_synchronize_inputs_waits_for_every_stream(stream, reader, provider):
    model, expected = reader
    session = InferenceSession(model, providers=[provider])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", filled_later(stream))
    binding.bind_output("y")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == expected


def test_synchronize_outputs_waits_for_every_stream(stream, reader):
    binding = InferenceSession(reader[0]).io_binding()
    binding.bind_ortvalue_output("y", value := filled_later(stream))
    binding.synchronize_outputs()
    assert value.numpy().tolist() == FRESH.tolist()


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("source", ["producer", "own stream"])
def test_a_run_waits_for_the_users_stream_and_for_a_producer(stream, reader, source, is_bound):
    model, expected = reader
    session = InferenceSession(model, providers=[(CUDA, {"user_compute_stream": stream})])
    for _ in range(2):
        x = OrtValue.from_dlpack(Producer()) if source == "producer" else filled_later(stream)
        if is_bound:
            binding = session.io_binding()
            binding.bind_ortvalue_input("x", x)
            binding.bind_output("y", "cuda")
            session.run_with_iobinding(binding)
            [y] = binding.copy_outputs_to_cpu()
        else:
            [y] = session.run(None, {"x": x})
        assert y.tolist() == expected
