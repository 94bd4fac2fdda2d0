"""Streams of TCP frames. Each frame gets one well-formed reply, and a sound one the right reply."""

import contextlib
import json

from onnxjit.serve.transport.tcp import TcpConnection
from tests.fuzz.mutations import EDGES, mutate
from tests.fuzz.serving import MODEL, PAYLOAD_LIMIT, UPLOAD_LIMIT, serving, tiny_case
from tests.serve.harness import CREATE, DESTROY, ERROR, EXECUTE, GET, HEADER, LIST, as_bytes, frame

QUICK_CASES = 300
NAMES = {"model": "tiny", "version": "1"}
WORDS = [*EDGES, *b'[ ] { } " , : null -1 1e999 \\ud800 \\u0000 "model":7,'.split()]
OPTIONS = {"cuda": 0, "input_shape": {"x": [1, 1]}, "session_options": {"logid": "a"}}


def make_frame(random, answers):
    """`answers` receives the right reply for the frame's JSON, if that is known."""
    task, body, binary = (
        random.choice((LIST, GET, DESTROY, 77)),
        NAMES,
        b"ignored" * random.randrange(2),
    )
    if random.random() < 0.7:
        feed, outputs = tiny_case(random)
        task, body = EXECUTE, {**NAMES, "data": feed}
        answers[as_bytes(body)] = outputs
    elif random.random() < 0.05:
        task, body = CREATE, {**NAMES, "model": "new", "option": OPTIONS}
        binary = random.choice((b"", b"no model", MODEL.SerializeToString()))
    body = mutate(random, as_bytes(body), WORDS) if random.random() < 0.3 else body
    return frame(task, body, binary)


def split(stream):
    """Yields the type and JSON of each whole frame, and None for a header that is not allowed."""
    while len(stream) >= HEADER.size:
        task, total, text, binary = HEADER.unpack_from(stream)
        most = UPLOAD_LIMIT if task == CREATE else PAYLOAD_LIMIT
        if not (0 <= text <= PAYLOAD_LIMIT and 0 <= binary <= most and total == text + binary):
            yield None
            return
        stream = stream[HEADER.size :]
        if len(stream) < total:
            return
        yield task, stream[:text]
        stream = stream[total:]


@contextlib.contextmanager
def start():
    with serving(TcpConnection) as exchange:

        def check(random):
            answers = {}
            stream = b"".join(make_frame(random, answers) for _ in range(random.randint(1, 4)))
            stream = mutate(random, stream) if random.random() < 0.5 else stream
            written, has_hung_up = exchange(random, stream)
            requests, replies = list(split(stream)), list(split(written))
            assert written == b"".join(frame(*reply) for reply in replies)
            assert has_hung_up == (None in requests)
            is_loaded = True
            for request, (task, text) in zip(requests, replies, strict=True):
                reply = json.loads(text)
                if is_loaded and request and request[0] == EXECUTE and request[1] in answers:
                    assert reply == answers[request[1]]
                elif task == ERROR:
                    assert reply.keys() == {"error", "error_type"}
                else:
                    assert task == request[0]
                    is_loaded &= task != DESTROY
            if has_hung_up:
                return "hung up"
            return "with an error" if any(task == ERROR for task, _ in replies) else "answered"

        yield check
