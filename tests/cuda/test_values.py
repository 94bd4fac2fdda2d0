"""OrtValue, IOBinding and DLPack with device memory."""

import gc

import ml_dtypes
import numpy as np
import pytest

from onnxjit import InferenceSession, InvalidArgument, OrtValue
from onnxjit.backends.cuda.device import dlpack
from tests.cuda.support import CUDA, IS_REAL, gpu_session
from tests.support import node_model, parse

X = np.arange(12, dtype=np.float32).reshape(3, 4)
# Written in place, the first rows would spoil the last.
FLIP = parse(
    "g (float[N, 4] x) => (y) { y = Slice(x, last, first, zero, last) }",
    last=np.int64([-1]),
    first=np.int64([-(2**63)]),
    zero=np.int64([0]),
)
pytestmark = pytest.mark.usefixtures("gpu")


def on_gpu(array, device=0):
    return OrtValue.ortvalue_from_numpy(array, "cuda", device)


def run_bound(session, x, y):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    return binding


@pytest.mark.parametrize("array", [X, X.T, X[:0], X.astype(">i8"), np.array(True)])
def test_a_value_goes_there_and_back(array):
    value = on_gpu(array)
    assert (value.device_name(), value.is_tensor(), value.shape()) == ("cuda", True, [*array.shape])
    assert value.tensor_size_in_bytes() == array.nbytes
    np.testing.assert_array_equal(value.numpy(), array)


def test_updates_keep_the_address():
    value = OrtValue.ortvalue_from_shape_and_type([3, 4], np.float32, "cuda", 0)
    address, host = value.data_ptr(), OrtValue.ortvalue_from_numpy(X * 0)
    assert not value.numpy().any()
    for source, expected in ((X, X), (on_gpu(-X), -X), (value, -X)):
        value.update_inplace(source)
        host.update_inplace(value)
        assert value.data_ptr() == address and (host.numpy() == expected).all()
    with pytest.raises(RuntimeError, match="cannot copy"):
        value.update_inplace(X[:1])


def test_what_cannot_be_on_a_gpu_is_refused():
    with pytest.raises(InvalidArgument, match="strings"):
        on_gpu(np.array(["a"]))
    with pytest.raises(InvalidArgument, match="device_id 99"):
        on_gpu(X, 99)
    binding = gpu_session(FLIP).io_binding()
    with pytest.raises(InvalidArgument, match="not in the memory of GPU 0"):
        binding.bind_input("x", "cuda", 0, np.float32, X.shape, X.ctypes.data)
    with pytest.raises(InvalidArgument, match="Unexpected input data type"):
        gpu_session(FLIP).run(None, {"x": on_gpu(X.astype(np.int32))})
    with pytest.raises(InvalidArgument, match="invalid dimensions"):
        gpu_session(FLIP).run(None, {"x": on_gpu(X.T)})


def test_bound_memory_is_used_where_it_lies(emulated):
    session, x, y = gpu_session(FLIP), on_gpu(X), on_gpu(X * 0)
    for step in range(3):
        x.update_inplace(X + step)
        emulated.calls.clear()
        assert run_bound(session, x, y).get_outputs() == [y]
        assert not [name for name in emulated.calls if "Memcpy" in name]
        np.testing.assert_array_equal(y.numpy(), X[::-1] + step)
    assert "cuLaunchKernel" not in emulated.calls


def test_an_output_may_share_its_buffer_with_an_input():
    value = on_gpu(X)
    run_bound(gpu_session(FLIP), value, value)
    np.testing.assert_array_equal(value.numpy(), X[::-1])


def test_a_buffer_of_the_wrong_shape_is_left_alone():
    small = on_gpu(X[:2])
    with pytest.raises(RuntimeError, match=r"float32\[3, 4\], and its buffer is float32\[2, 4\]"):
        run_bound(gpu_session(FLIP), on_gpu(X), small)
    np.testing.assert_array_equal(small.numpy(), X[:2])


def test_raw_addresses_need_no_alignment():
    session, x, y = (
        gpu_session(FLIP),
        on_gpu(np.append(np.float32(9), X)),
        on_gpu(np.zeros(13, np.float32)),
    )
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data_ptr() + 4)
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, y.data_ptr() + 4)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y.numpy(), [0, *X[::-1].flat])


def test_outputs_that_runs_allocate_are_the_callers_own():
    session, results = gpu_session(FLIP), []
    binding = session.io_binding()
    binding.bind_output("y", "cuda")
    for step in range(5):
        binding.bind_cpu_input("x", X + step)
        session.run_with_iobinding(binding)
        results += binding.get_outputs()
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], X[::-1] + 4)
    del session, binding
    gc.collect()
    for step, result in enumerate(results):
        assert result.device_name() == "cuda" and (result.numpy() == X[::-1] + step).all()


def test_a_cache_that_is_fed_back_stays_there_and_reuses_memory(emulated):
    session = gpu_session(parse("g (float[N, 4] x) => (y) { y = Concat<axis=0>(x, w) }", w=X[:1]))
    binding, cache = session.io_binding(), on_gpu(X[:0])
    emulated.calls.clear()
    for _ in range(100):
        binding.bind_ortvalue_input("x", cache)
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
        [cache] = binding.get_outputs()
    assert emulated.calls["cuMemAlloc"] < 15 and not emulated.calls["cuMemcpyDtoHAsync"]
    np.testing.assert_array_equal(cache.numpy(), X[[0] * 100])


@pytest.mark.parametrize("providers", [None, [CUDA]])
def test_the_cpu_reads_and_writes_device_values(providers):
    model, _ = node_model("Unique", X)
    session = InferenceSession(model, providers=providers)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x0", on_gpu(X // 4))
    binding.bind_output("y0", "cuda")
    session.run_with_iobinding(binding)
    [y] = binding.get_outputs()
    assert (y.device_name(), y.numpy().tolist()) == ("cuda", [0, 1, 2])


def test_a_shape_on_the_device_is_read_for_the_guards():
    session = gpu_session(parse("g (float[3, 4] x, int64[2] s) => (y) { y = Reshape(x, s) }"))
    for shape in ([2, 6], [12, 1], [-1, 3]):
        [y] = session.run(None, {"x": on_gpu(X), "s": on_gpu(np.int64(shape))})
        np.testing.assert_array_equal(y, X.reshape(shape))


def test_values_of_another_gpu_are_copied(emulated):
    y = on_gpu(X * 0, 1)
    run_bound(gpu_session(FLIP), on_gpu(X, 1), y)
    np.testing.assert_array_equal(y.numpy(), X[::-1])


@pytest.mark.parametrize(
    "dtype, code", [(np.float32, 2), (np.int64, 0), (ml_dtypes.bfloat16, 4), (bool, 6)]
)
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_dlpack_shares_device_memory(dtype, code, version):
    value = on_gpu(X.astype(dtype))
    address, capsule = value.data_ptr(), value.__dlpack__(stream=1, max_version=version)
    head = dlpack.head(capsule)
    assert value.__dlpack_device__() == (head.device_type, head.device_id) == (2, 0)
    assert (head.data, head.rank, head.code) == (address, 2, code)
    shared = [OrtValue.from_dlpack(each) for each in (capsule, value)]
    del value
    for each in shared:
        assert (each.device_name(), each.data_ptr()) == ("cuda", address)
        np.testing.assert_array_equal(each.numpy(), X.astype(dtype), strict=True)
    with pytest.raises(InvalidArgument, match="unused"):
        OrtValue.from_dlpack(capsule)


def test_dlpack_holds_the_memory_and_then_lets_go(emulated):
    capsules = [on_gpu(X).to_dlpack(), on_gpu(X).to_dlpack()]
    values = [OrtValue.from_dlpack(capsules.pop())]
    assert emulated.calls["cuMemFree"] == 0
    capsules.clear()
    values.clear()
    assert emulated.calls["cuMemFree"] == 2


def test_numpy_gets_only_a_copy():
    value = on_gpu(X)
    with pytest.raises((RuntimeError, BufferError), match="device"):
        np.from_dlpack(value)
    # What `np.from_dlpack(value, device="cpu")` asks for, from NumPy 2.1 on.
    capsule = value.__dlpack__(dl_device=(1, 0), copy=None, max_version=(1, 0))
    np.testing.assert_array_equal(np.from_dlpack(dlpack.Capsule(capsule)), X)


@pytest.mark.skipif(not IS_REAL, reason="PyTorch needs a real GPU")
def test_pytorch_on_both_sides():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).cuda() + 1
    session = gpu_session(FLIP)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(x))
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert torch.equal(torch.from_dlpack(binding.get_outputs()[0]), x.flip(0))
    with pytest.raises(InvalidArgument, match="contiguous"):
        OrtValue.from_dlpack(x.T)
