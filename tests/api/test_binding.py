"""OrtValue and IOBinding."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnxjit
from onnxjit import OrtValue
from tests.support import parse


@pytest.fixture(scope="module")
def session():
    model = parse("g (float[n] x) => (float[n] y, float[n] z) { y = Add(x, x)  z = Neg(x) }")
    return onnxjit.InferenceSession(model)


def test_a_value_shares_its_arrays_memory():
    array = np.zeros((2, 3), np.float32)
    value = OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert value.data_ptr() == array.ctypes.data
    value.update_inplace(np.ones((2, 3), np.float32))
    assert array.sum() == 6
    with pytest.raises(RuntimeError, match="float64"):
        value.update_inplace(np.ones((2, 3)))
    with pytest.raises(onnxjit.NotImplemented, match="npu"):
        OrtValue.ortvalue_from_numpy(array, "npu")


def test_dlpack_shares_memory_both_ways():
    array = np.arange(3)
    for source in (array, array.__dlpack__()):
        assert np.shares_memory(np.from_dlpack(OrtValue.from_dlpack(source)), array)


def test_memory_from_dlpack_can_be_written():
    for share in (lambda x: x, lambda x: x.__dlpack__()):
        array = np.arange(3)
        OrtValue.from_dlpack(share(array)).update_inplace(np.array([7, 8, 9]))
        assert array.tolist() == [7, 8, 9]


def test_read_only_memory_from_dlpack_stays_as_it_is():
    array = np.frombuffer(bytes(3), np.uint8)
    # NumPy 2.0 refuses to export it.
    with pytest.raises((ValueError, BufferError), match=r"read-?only"):
        OrtValue.from_dlpack(array).update_inplace(np.ones(3, np.uint8))


def test_bits_can_be_given_another_type():
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3FC0]), TensorProto.BFLOAT16)
    assert (value.numpy().dtype, value.numpy().item()) == (ml_dtypes.bfloat16, 1.5)
    with pytest.raises(onnxjit.InvalidArgument, match="uint8"):
        OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint8([1, 2]), TensorProto.BFLOAT16)


def test_running_with_values(session):
    [z] = session.run_with_ort_values(["z"], {"x": OrtValue.ortvalue_from_numpy(np.float32([1]))})
    assert z.numpy().tolist() == [-1]


def test_bound_memory_is_read_and_written_at_run_time(session):
    state, binding = np.zeros(2, np.float32), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (2,), state.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, (2,), state.ctypes.data)
    state[:] = 1, 2
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert state.tolist() == [4, 8]
    assert [y.tolist() for y in binding.copy_outputs_to_cpu()] == [[-2, -4], [4, 8]]
    assert binding.get_outputs()[1].data_ptr() == state.ctypes.data


def test_a_binding_that_does_not_fit_raises(session):
    binding, small = onnxjit.IOBinding(session), OrtValue.ortvalue_from_shape_and_type([1], "f4")
    binding.bind_cpu_input("x", np.float32([1, 2]))
    binding.bind_ortvalue_output("y", small)
    with pytest.raises(RuntimeError, match=r"float32\[2\], and its buffer is float32\[1\]"):
        session.run_with_iobinding(binding)
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError, match="missing"):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match='no output "w"'):
        binding.bind_output("w")
    with pytest.raises(RuntimeError, match="null"):
        binding.bind_input("x", "cpu", 0, np.float32, (2,), 0)
