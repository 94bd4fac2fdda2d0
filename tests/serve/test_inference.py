"""The Open Inference Protocol, through NVIDIA's client."""

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.serve.harness import Server, as_bytes
from tests.serve.models import INTEGERS, save, scaling


class Client:
    """Hides the differences between the three ways to send a tensor."""

    def __init__(self, server, way):
        self.way = way
        self.module = tritonclient.grpc if way == "grpc" else tritonclient.http
        address = server.address("grpc" if way == "grpc" else "http")
        self.triton = self.module.InferenceServerClient(address)
        self.as_json = {"as_json": True} if way == "grpc" else {}

    def infer(self, model, feed, outputs=(), **options):
        form = {"binary_data": False} if self.way == "json" else {}
        inputs = []
        for name, array in feed.items():
            datatype = "BF16" if name == "bf16" else np_to_triton_dtype(array.dtype)
            inputs.append(self.module.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array, **form)
        wanted = [self.module.InferRequestedOutput(name, **form) for name in outputs]
        return self.triton.infer(model, inputs, outputs=wanted or None, **options)


@pytest.fixture(params=["json", "binary", "grpc"])
def client(server, request):
    client = Client(server, request.param)
    yield client
    client.triton.close()


def test_health_and_metadata(client):
    triton = client.triton
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("tiny") and triton.is_model_ready("tiny", "1")
    assert not triton.is_model_ready("tiny", "9") and not triton.is_model_ready("absent")
    assert "binary_tensor_data" in triton.get_server_metadata(**client.as_json)["extensions"]
    [output] = triton.get_model_metadata("tiny", **client.as_json)["outputs"]
    assert (output["name"], output["datatype"]) == ("output", "FP32")
    assert list(map(int, output["shape"])) == [-1, 1]


FEEDS = {
    "ints": {name: np.array([np.iinfo(name).min, np.iinfo(name).max], name) for name in INTEGERS},
    "floats": {
        "f16": np.float16([0.1, 65504]),
        "bf16": np.float32([0.10009765625, -3]),  # The client holds this type as float32.
        "f32": np.float32([0.1]),
        "f64": np.linspace(0, 1e300, 10_000),
    },
    "bool": {"x": np.array([[True, False], [False, False]])},
    "text": {"x": np.array(["héllo".encode(), b"", b"a\0b"], object)},
    "norank": {"x": np.zeros((2, 0, 3), "f")},
}


@pytest.mark.parametrize("model", FEEDS)
def test_every_datatype_comes_back(client, model):
    if (model, client.way) == ("floats", "json"):
        pytest.skip("tritonclient sends BF16 only as binary")
    client.triton.load_model(model)
    feed = FEEDS[model]
    result = client.infer(model, feed, [f"{name}_out" for name in feed])
    for name, array in feed.items():
        found = result.as_numpy(f"{name}_out")
        if client.way == "json" and model == "text":
            found = np.array([text.encode() for text in found], object)
        # The client gives every empty tensor one type.
        np.testing.assert_array_equal(found, array, strict=array.size > 0)


def test_ids_and_chosen_outputs(server, client):
    server.ensure("ints/1")
    result = client.infer("ints", FEEDS["ints"], ["uint8_out"], request_id="é7", model_version="1")
    response = result.get_response(**client.as_json)
    assert (response["id"], response["model_name"], response["model_version"]) == (
        "é7",
        "ints",
        "1",
    )
    assert [output["name"] for output in response["outputs"]] == ["uint8_out"]
    assert client.infer("ints", FEEDS["ints"]).as_numpy("int8_out").tolist() == [-128, 127]


@pytest.mark.parametrize(
    "model, feed, outputs, message",
    [
        ("absent", {"i": np.int64([0])}, [], "'absent' is not loaded"),
        ("gather", {"i": np.int32([0])}, [], "Input i is INT64, not 'INT32'"),
        ("gather", {"j": np.int64([0])}, [], "no input 'j'"),
        ("gather", {"i": np.int64([0])}, ["z"], "no output 'z'"),
        ("gather", {"i": np.int64([[0]])}, [], "rank"),
        ("gather", {"i": np.int64([3])}, [], "index 3"),
        ("tiny", {"x": np.float32([[0]])}, [], "Input z is missing"),
        ("seq", {"x": np.float32([0])}, [], "Output y is not a tensor"),
    ],
)
def test_errors(server, client, model, feed, outputs, message):
    server.ensure("gather/1")
    server.ensure("seq/1")
    with pytest.raises(InferenceServerException, match=message) as raised:
        client.infer(model, feed, outputs)
    statuses = (
        ["404", "StatusCode.NOT_FOUND"]
        if model == "absent"
        else ["400", "StatusCode.INVALID_ARGUMENT"]
    )
    assert raised.value.status() in statuses


def test_repository(folder, client):
    name, triton = f"versioned_{client.way}", client.triton

    def states():
        index = triton.get_model_repository_index(**client.as_json)
        entries = index["models"] if client.as_json else index
        return {each["version"]: each["state"] for each in entries if each["name"] == name}

    def factor(**options):
        return client.infer(name, {"x": np.float32([[1]])}, **options).as_numpy("y").item()

    for version in (2, 9):
        save(scaling(version), folder / f"models/{name}/{version}/model.onnx")
    triton.load_model(name)
    assert (states(), factor()) == ({"2": "UNAVAILABLE", "9": "READY"}, 9)
    save(scaling(10), folder / f"models/{name}/10.onnx")
    triton.load_model(name)
    assert (factor(), factor(model_version="9")) == (10, 9)
    (folder / f"models/{name}/10.onnx").write_bytes(b"half written")
    with pytest.raises(InferenceServerException, match="Failed to load"):
        triton.load_model(name)
    assert factor() == 10
    with pytest.raises(InferenceServerException, match="'config' is not supported"):
        triton.load_model(name, config="{}")
    triton.unload_model(name)
    assert set(states().values()) == {"UNAVAILABLE"}
    assert not triton.is_model_ready(name)


def test_typed_contents_over_grpc(server):
    server.ensure("gather/1")
    tensor = {
        "name": "i",
        "datatype": "INT64",
        "shape": [2],
        "contents": {"int64_contents": [2, 0]},
    }
    with grpc.insecure_channel(server.address("grpc")) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="gather", inputs=[tensor]))
        assert np.frombuffer(reply.raw_output_contents[0], "f").tolist() == [7, 5]
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for data, code in [
            (b"\xff\xff", "INVALID_ARGUMENT"),
            (bytes(11 << 20), "RESOURCE_EXHAUSTED"),
        ]:
            with pytest.raises(grpc.RpcError) as raised:
                infer(data)
            assert raised.value.code().name == code


def test_sizes_may_be_written_with_a_point(server):
    server.ensure("gather/1")
    tensor = {"name": "i", "datatype": "INT64", "shape": [2.0], "data": [2.0, 0]}
    reply = server.request("POST", "/v2/models/gather/infer", {"inputs": [tensor]})
    assert reply.json["outputs"] == [
        {"name": "y", "datatype": "FP32", "shape": [2], "data": [7, 5]}
    ]


@pytest.mark.parametrize(
    "tensor, binary, message",
    [
        ({"shape": [3], "data": [1, 2]}, b"", "has 2 elements, and its shape [3] needs 3"),
        ({"shape": [1, 2], "data": [[1], [2]]}, b"", "is nested as [2, 1]"),
        ({"shape": [1.5], "data": [1]}, b"", "cannot have the shape"),
        ({"shape": [-1], "data": [1]}, b"", "cannot have the shape"),
        ({"shape": [0, 2**62, 2**62], "data": []}, b"", "cannot have the shape"),
        ({"shape": "1", "data": [1]}, b"", '"shape" must be an array'),
        ({"shape": [1], "data": ["a"]}, b"", "needs a number"),
        ({"shape": [1]}, b"", "neither data nor"),
        ({"shape": [1], "parameters": {"binary_data_size": 8}}, bytes(4), "claims 8 bytes"),
        ({"shape": [1], "parameters": {"binary_data_size": 3}}, bytes(3), "not a whole number"),
        ({"shape": [1], "parameters": {"binary_data_size": 4}}, bytes(5), "belong to no input"),
        ({"shape": [1], "parameters": {"shared_memory_region": "a"}}, b"", "not supported"),
    ],
)
def test_malformed_tensors(server, tensor, binary, message):
    server.ensure("norank/1")
    header = as_bytes({"inputs": [{"name": "x", "datatype": "FP32", **tensor}]})
    headers = {"Inference-Header-Content-Length": len(header)}
    reply = server.request("POST", "/v2/models/norank/infer", header + binary, headers)
    assert (reply.status, list(reply.json)) == (400, ["error"])
    assert message in reply.json["error"]


def test_a_file_of_the_command_line_can_be_loaded_again(tmp_path):
    save(scaling(2), tmp_path / "my.net.onnx")
    entry = "--prepare-model=other:7(path=my.net.onnx, session_options.logid=kept)"
    with Server(tmp_path, "my.net.onnx", entry) as server:

        def change(model, action):
            assert server.request("POST", f"/v2/repository/models/{model}/{action}").status == 200

        change("my_net", "unload")
        change("other", "unload")
        index = server.request("POST", "/v2/repository/index").json
        assert [(each["name"], each["state"]) for each in index] == [
            ("my_net", "UNAVAILABLE"),
            ("other", "UNAVAILABLE"),
        ]
        save(scaling(3), tmp_path / "my.net.onnx")
        change("my_net", "load")
        assert server.run("my_net/1", {"x": [1]}).json == {"y": [[3]]}
        assert server.request("DELETE", "/api/sessions/my_net/1").status == 200
        assert server.create("my_net/1").status == 200
        assert server.run("my_net/1", {"x": [2]}).json == {"y": [[6]]}
        change("other", "load")
        option = server.request("GET", "/api/sessions/other/7").json["option"]
        assert option["session_options"] == {"logid": "kept"}
