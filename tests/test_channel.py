"""Messages between processes."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile

import pytest

from onnxjit.base.channel import Channel, SharedMemoryChannel


@pytest.fixture(params=["pipe", "shared memory"])
def ends(request):
    with contextlib.ExitStack() as stack:

        def pipe():
            return [*map(stack.enter_context, map(open, os.pipe(), ("rb", "wb")))]

        (first_in, second_out), (second_in, first_out) = pipe(), pipe()
        pipes = (first_in, first_out), (second_in, second_out)
        if request.param == "pipe":
            yield [Channel(*each) for each in pipes]
        else:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            yield [SharedMemoryChannel(*each, file) for each in pipes]


def test_messages_of_changing_sizes_arrive_whole_both_ways(ends):
    for size in (0, 1, 5000, 3, 9000, 0):
        for sender, receiver in (ends, ends[::-1]):
            body = bytes(number % 251 for number in range(size))
            assert not receiver.has_message()
            sender.send(body, b"", memoryview(body[::-1]))
            assert receiver.has_message()
            assert receiver.receive() == body + body[::-1]


@pytest.mark.parametrize("kept", [0, 3, 8, 12])
def test_a_message_that_is_cut_off_is_not_delivered(kept):
    sent = io.BytesIO()
    Channel(io.BytesIO(), sent).send(b"hello")
    with pytest.raises(EOFError):
        Channel(io.BytesIO(sent.getvalue()[:kept]), io.BytesIO()).receive()


def test_what_a_child_prints_stays_out_of_the_channel():
    script = (
        "from onnxjit.base.channel import Channel, pipes_to_parent\n"
        "channel = Channel(*pipes_to_parent())\n"
        "print('noise', flush=True)\n"
        "channel.send(channel.receive(), b'!')"
    )
    request = io.BytesIO()
    Channel(io.BytesIO(), request).send(b"echo")
    child = subprocess.run(
        [sys.executable, "-c", script], input=request.getvalue(), capture_output=True, check=True
    )
    assert Channel(io.BytesIO(child.stdout), io.BytesIO()).receive() == b"echo!"
    assert b"noise" in child.stderr
