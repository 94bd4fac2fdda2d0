"""Damaged models. Each must run, or be refused with a reason, within seconds and 4 GiB."""

import copy
import math
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxjit
from onnxjit.base.errors import RuntimeException
from onnxjit.tools.samples import sample, sample_shape
from tests.conformance import corpus
from tests.fuzz.messages import damage
from tests.fuzz.mutations import mutate
from tests.reliability.limits import memory_cap

QUICK_CASES = 300
_MAX_SECONDS = 10  # Of processor time, for a load and a run.
_RUN_SECONDS = 2
_MAX_FED_ELEMENTS = 1 << 20

_IMPORTS = 'opset_import: ["": 21, "local": 1]'
# What the corpus lacks: functions, nested subgraphs, and every way of storing a weight.
_PROGRAM = f"""<ir_version: 10, {_IMPORTS}>
g (float[n, 32] x, int64 trips, bool flag) => (float[n, 40] y) {{
    a = MatMul(x, inline) b = Add(a, external) c = Mul(b, sparse)
    y = Loop(trips, flag, c) <body = f (int64 i, bool on, float[] s) => (bool again, float[] t) {{
        again = Identity(on)
        t = If(flag) <then_branch = p () => (float[] u) {{ u = local.Outer<k = 0.5>(s) }},
                      else_branch = q () => (float[] v) {{ v = Sub(s, external) }}> }}> }}
<domain: "local", {_IMPORTS}> Outer<k>(p) => (q) {{ q = local.Leaky<slope: float = @k>(p) }}
<domain: "local", {_IMPORTS}>
Leaky<slope: float = 0.1>(p) => (q) {{ q = LeakyRelu<alpha: float = @slope>(p) }}"""


def _program(folder):
    model = onnx.parser.parse_model(_PROGRAM)
    external = numpy_helper.from_array(np.ones(40, np.float32), "external")
    (folder / "weights").write_bytes(external.raw_data)
    onnx.external_data_helper.set_external_data(external, "weights", 0, 160)
    external.ClearField("raw_data")
    inline = numpy_helper.from_array(np.ones((32, 40), np.float32), "inline")
    model.graph.initializer.extend([inline, external])
    values = numpy_helper.from_array(np.float32([1, 2]), "sparse")
    places = numpy_helper.from_array(np.array([3, 9]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [40]))
    return model, {"trips": np.array(3), "flag": np.array(True)}


def _seed(random, by_operator):
    case = random.choice(random.choice(by_operator))
    if len(case.data_sets) == 1 and random.random() < 0.5:
        case = corpus.with_constants(case)
    if random.random() < 0.3:
        case = corpus.with_dynamic_sizes(case)
    names = (value.name for value in case.model.graph.input)
    return case.model, dict(zip(names, case.data_sets[0][0], strict=True))


@contextmanager
def start():
    groups = defaultdict(list)
    for case in corpus.generate():
        if case.model.ByteSize() < 20_000:
            groups[case.model.graph.node[-1].op_type].append(case)
    by_operator = list(groups.values())
    with tempfile.TemporaryDirectory() as folder, memory_cap():
        path, program = Path(folder, "model.onnx"), _program(Path(folder))

        def check(random):
            model, feed = program if random.random() < 0.2 else _seed(random, by_operator)
            if random.random() < 0.15:
                path.write_bytes(mutate(random, model.SerializeToString()))
            else:
                model, (donor, _) = copy.deepcopy(model), _seed(random, by_operator)
                for _ in range(random.choice((1, 1, 2, 3))):
                    damage(random, model, donor)
                path.write_bytes(model.SerializeToString())
            started = time.process_time()
            outcome = _try(path, feed)
            assert time.process_time() - started < _MAX_SECONDS
            return outcome

        yield check


def _try(path, feed):
    outcome, options = "refused at load", onnxjit.RunOptions()
    timer = threading.Timer(_RUN_SECONDS, setattr, (options, "terminate", True))
    try:
        session = onnxjit.InferenceSession(path, onnxjit.SessionOptions(intra_op_num_threads=1))
        outcome = "refused when run"
        feed = {each.name: _value(each, feed.get(each.name)) for each in session.get_inputs()}
        timer.start()
        session.run(None, feed, options)
    except RuntimeException:
        raise  # Nobody foresaw it, so its message does not give the cause.
    except onnxjit.OnnxJitError as error:
        assert str(path) in error.detail or outcome != "refused at load"
        return outcome
    finally:
        timer.cancel()
    return "ran"


def _value(declared, original):
    """What the undamaged model was fed, if that still fits."""
    kind, shape = declared.value_type, sample_shape(declared.value_type, {})
    if isinstance(original, np.ndarray) and kind.dtype and original.dtype == kind.dtype.numpy:
        pairs = zip(original.shape, kind.shape or (), strict=False)
        if len(shape) == original.ndim and all(a == b for a, b in pairs if isinstance(b, int)):
            return original
    if kind.kind == "seq":
        return original if isinstance(original, list) else []
    if math.prod(filter(None, shape)) > _MAX_FED_ELEMENTS or len(shape) > 32:
        raise onnxjit.InvalidArgument("too large to feed")
    return sample(kind, shape, np.random.default_rng(0))
