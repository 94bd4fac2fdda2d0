"""Tests an image from inside, while its entry point runs: smoke_test.py VERSION [--cuda]"""

import json
import re
import runpy
import sys
import time
from pathlib import Path

import numpy as np

import onnxjit
from onnxjit.tools.example import Example

# Enough for an emulated processor.
PATIENCE_SECONDS = 600
HEALTH = runpy.run_path(str(Path("bin/health_check.py")))


def call(method, path, body=None):
    connection = HEALTH["connect"](HEALTH["find_config"](), PATIENCE_SECONDS)
    connection.request(method, path, body and json.dumps(body))
    reply = connection.getresponse()
    text = reply.read().decode()
    assert reply.status == 200, f"{method} {path} gives {reply.status}: {text}"
    return text


def main(version, *flags):
    assert onnxjit.__version__ == version, f"the image holds {onnxjit.__version__}"
    deadline = time.monotonic() + PATIENCE_SECONDS
    while problem := HEALTH["problem"]():
        assert time.monotonic() < deadline, problem
        time.sleep(0.1)
    assert re.fullmatch(r"\d+\.\d+\.\d+", call("GET", "/api/version"))

    example, has_gpu = Example(), "--cuda" in flags
    Path("models/smoke").mkdir(exist_ok=True)
    Path("models/smoke/1.onnx").write_bytes(example.model)
    request = {"model": "smoke", "version": "1", "option": {"cuda": has_gpu}}
    session = json.loads(call("POST", "/api/sessions", request))
    if has_gpu:
        assert session["option"]["cuda"] == {"device_id": 0}, f"it is not on the GPU: {session}"

    features = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    outputs = json.loads(call("POST", "/api/sessions/smoke/1", {"features": features.tolist()}))
    np.testing.assert_allclose(outputs["probabilities"], example.expected(features), atol=1e-4)
    call("DELETE", "/api/sessions/smoke/1")
    print("The image has passed its test.")


if __name__ == "__main__":
    main(*sys.argv[1:])
