"""Programs that need a process of their own: `python -m tests.reliability.scenes NAME`."""

import ctypes
import itertools
import mmap
import os
import sys
import threading
import time

import numpy as np
import numpy.testing  # Early, since a fork during its lazy import would hang the child.

import onnxjit
from tests.reliability.killing import forked
from tests.support import assert_close, parse

_RANDOM = np.random.default_rng(0)
X, W = _RANDOM.standard_normal((2, 256, 256), np.float32)
GRAPH = """g (float[n, 256] x, float[k] b, int64 row) => (float[] y, int64[] z) {
    p = MatMul(x, w) q = Gather(x, row) r = Mul(b, scale) y = Sum(p, q, r)
    found = NonZero(b) z = Neg(found) }"""


def load(threads=4, scale=2):
    model = parse(GRAPH, w=W, scale=np.float32(scale))
    return onnxjit.InferenceSession(model, onnxjit.SessionOptions(intra_op_num_threads=threads))


def check(session, rows=256, *, is_broadcast=False, row=0, options=None):
    x, bias = X[:rows], W[0, :1] if is_broadcast else W[0]
    y, z = session.run(None, {"x": x, "b": bias, "row": np.array(row)}, options)
    # Not through BLAS, whose own threads do not always survive a fork.
    assert_close(y, np.einsum("ik,kj", x, W) + x[row] + 2 * bias)
    assert_close(z, -np.array(bias.nonzero()))


def _keep_doing(work):
    """Returns once a daemon thread has started on it."""
    started = threading.Event()

    def repeat():
        for number in itertools.count():
            started.set()
            work(number)

    threading.Thread(target=repeat, daemon=True).start()
    started.wait()


def fork_among_busy_threads():
    """The first fork falls within another thread's first load, and so within its imports."""
    options, children = onnxjit.RunOptions(), []
    _keep_doing(lambda number: load(scale=3 + number))
    time.sleep(0.02)
    children.append(forked(lambda: check(load())))
    session = load()
    _keep_doing(lambda _: check(session, options=options))

    def in_child():
        check(session, is_broadcast=True, options=options)
        check(load())

    for _ in range(4):
        time.sleep(0.02)
        children.append(forked(in_child))
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)


def exit_among_busy_threads():
    session = load()
    check(session)
    feed = {"x": X, "b": W[0], "row": np.array(0)}
    _keep_doing(lambda _: session.run(None, feed))
    _keep_doing(lambda number: load(scale=3 + number))
    session.run_async(None, feed, lambda *_: None, None)
    time.sleep(0.1 + np.random.default_rng().random() / 10)


def link_between_huge_arrays():
    """Leaves only single free pages, too far apart for a 32-bit offset, as huge arrays may."""
    check(load())
    library, gap, holes = ctypes.CDLL(None), 3 << 30, 64
    library.mmap.restype = ctypes.c_size_t

    def reserve(size):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        return library.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

    start = reserve(gap * holes)
    while reserve(mmap.PAGESIZE) > start:
        pass
    for number in range(holes):
        library.munmap(ctypes.c_size_t(start + number * gap), ctypes.c_size_t(mmap.PAGESIZE))
    for name, function in (("Exp", np.exp), ("Tanh", np.tanh), ("Sin", np.sin)):
        model = parse(f"g (float[n] x) => (float[n] y) {{ y = {name}(x) }}")
        assert_close(onnxjit.InferenceSession(model).run(None, {"x": X[0]})[0], function(X[0]))


SCENES = {
    scene.__name__: scene
    for scene in (fork_among_busy_threads, exit_among_busy_threads, link_between_huge_arrays)
}

if __name__ == "__main__":
    SCENES[sys.argv[1]]()
    print("done")
