"""Large batches run in micro-batches, if their samples are independent."""

import numpy as np
import pytest

import onnxjit
from onnxjit.runtime import memory
from tests.compilation import compile_and_run, normal
from tests.support import parse


def network(middle):
    return parse(
        f"""g (float[N, 64] x, float[512] shared, int64[N, 1] pick) => (float[] y, float[] z) {{
            a = MatMul(x, up)  b = Add(a, shared)  c = {middle}  y = MatMul(c, down)
            [lookup] z = GatherElements<axis = 1>(y, pick)
        }}""",
        up=normal(64, 512) / 8,
        down=normal(512, 20),
    )


def feed(samples):
    return {
        "x": normal(samples, 64),
        "shared": normal(512),
        "pick": np.arange(samples)[:, None] % 20,
    }


def launches(session):
    """How often the last kernel of the last call ran."""
    return [event.launches for event in session.get_profile() if event.kind != "run"][-1]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_micro_batches_give_the_result_of_the_whole(threads):
    feeds = [feed(samples) for samples in (0, 1, 700, 3001)]
    session = compile_and_run(
        network("LogSoftmax(b)"), *feeds, intra_op_num_threads=threads
    ).session
    assert launches(session) > 1 and launches(session) % threads == 0
    assert session.compilation_count == 1


def test_samples_that_interact_stay_together():
    assert launches(compile_and_run(network("LogSoftmax<axis = 0>(b)"), feed(3001)).session) == 1


def test_a_failed_check_in_a_micro_batch_names_its_node():
    session = compile_and_run(
        network("Relu(b)"), good := feed(3000), intra_op_num_threads=2
    ).session
    for sample in (0, 1500, 2999):
        with pytest.raises(onnxjit.InvalidArgument, match=r"lookup.*77"):
            session.run(None, good | {"pick": 77 * (np.arange(3000) == sample)[:, None]})


@pytest.mark.parametrize("threads", [1, 2])
def test_micro_batches_stay_inside_their_workspace(threads, monkeypatch):
    """These kernels need no memory of their own, so the worker slots lie side by side."""
    margins, allocate = [], memory.allocate

    def allocate_with_margin(size):
        block = allocate(3 * size)
        block[size:] = 0x5A
        margins.append(block[size:])
        return block[:size]

    monkeypatch.setattr(memory, "allocate", allocate_with_margin)
    text = "g (float[N, 64] x) => (float[] y, float[] z) { e = Exp(x)  y = Sin(e)  z = Cos(e) }"
    inputs = {"x": normal(9000, 64) / 2}
    session = compile_and_run(parse(text), inputs, intra_op_num_threads=threads).session
    assert launches(session) > 1
    assert all((margin == 0x5A).all() for margin in margins)
