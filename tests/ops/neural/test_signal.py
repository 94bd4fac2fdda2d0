"""Fourier transforms, windows and filter banks."""

import numpy as np
import pytest

import onnxjit
from onnxjit.base.errors import Fail, InvalidArgument
from tests.ops.neural.checks import check, normal, run_reference
from tests.support import assert_close, node_model, run_op


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1:].sum(-1, np.float64)


def as_parts(z, dtype=np.float32):
    return np.stack([z.real, z.imag], -1).astype(dtype)


@pytest.mark.parametrize("length", [1, 30, 257, 400, 4096, 2 * 131])
@pytest.mark.parametrize("parts, inverse", [(1, 0), (2, 1)])
def test_dft(length, parts, inverse):
    x = normal(3, length, parts)
    expected = (np.fft.ifft if inverse else np.fft.fft)(as_complex(x))
    assert_close(run_op("DFT", x, inverse=inverse), as_parts(expected))


def test_dft_of_varying_lengths():
    model, _ = node_model("DFT", normal(1, 1, 2, dtype=np.float64), dynamic=True)
    session = onnxjit.InferenceSession(model)
    for length in (7, 100, 150, 255, 131):
        x = normal(2, length, 2, dtype=np.float64)
        expected = as_parts(np.fft.fft(as_complex(x)), np.float64)
        assert_close(session.run(None, {"x0": x})[0], expected, 1e-13)


@pytest.mark.parametrize("length", [9, 16, 1024])
def test_one_sided_transforms_pad_and_cut(length):
    x, z = normal(12, 2, 1), normal(7, 2, 2)
    options = {"onesided": 1, "axis": 0, "opset": 17, "constants": [1]}
    expected = as_parts(np.fft.rfft(x[..., 0], length, axis=0))
    assert_close(run_op("DFT", x, np.int64(length), **options), expected)
    expected = np.fft.irfft(as_complex(z), length, axis=0)[..., None].astype(np.float32)
    assert_close(run_op("DFT", z, np.int64(length), inverse=1, **options), expected)


@pytest.mark.parametrize("frame, parts", [(20, 1), (20, 2), (1024, 1)])
def test_stft(frame, parts):
    signal, window = normal(2, 3 * frame, parts), normal(frame)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(signal), frame, 1)[:, ::7]
    expected = np.fft.fft(frames * window)[..., : frame // 2 + 1 if parts == 1 else frame]
    got = run_op("STFT", signal, np.int64(7), window, onesided=int(parts == 1), constants=[1, 2])
    assert_close(got, as_parts(expected))


@pytest.mark.parametrize(
    "op_type, inputs, error, message",
    [
        ("DFT", (normal(1, 4, 3),), Fail, "last axis"),
        ("DFT", (normal(1, 4, 1), np.int64(0)), InvalidArgument, "dft_length"),
        ("DFT", (normal(1, 4, 1), None, np.int64(-1)), InvalidArgument, "holds the parts"),
        ("STFT", (normal(1, 4, 1), np.int64(0)), InvalidArgument, "frame_step"),
        ("STFT", (normal(1, 4, 1), np.int64(1), normal(5)), InvalidArgument, "does not fit"),
        ("HannWindow", (np.int64(-2),), InvalidArgument, "negative"),
    ],
)
def test_bad_inputs_are_refused(op_type, inputs, error, message):
    with pytest.raises(error, match=message):
        run_op(op_type, *inputs)


@pytest.mark.parametrize(
    "op_type, window",
    [("HannWindow", np.hanning), ("BlackmanWindow", np.blackman), ("HammingWindow", np.hamming)],
)
def test_windows(op_type, window):
    got = run_op(op_type, np.int32(33), output_datatype=11, opset=29)
    assert_close(got, window(34)[:-1], 1e-7)


def test_mel_weight_matrix():
    inputs = np.int64(40), np.int64(400), np.int64(16000), np.float32(20), np.float32(7600)
    check("MelWeightMatrix", *inputs, peer=run_reference)


def test_the_real_bins_of_a_real_signal_are_real():
    spectrum = run_op("DFT", normal(5, 20, 1), onesided=1)
    assert not spectrum[:, [0, -1], 1].any()
