import gzip
import json
import math
import socket
from contextlib import ExitStack

import numpy as np
import pytest


def predict(server, signature, **body):
    return server.rest("zoo:predict", {"signature_name": signature, **body})


@pytest.mark.parametrize(
    ("target", "body", "expected"),
    [
        ("half:predict", {"instances": [[2.0], [3]]}, {"predictions": [[3.0], [3.5]]}),
        ("half:predict", {"instances": [2.0, 3.0, 4.0]}, {"predictions": [3.0, 3.5, 4.0]}),
        ("half:predict", {"instances": [[1.0, 2.0], [3.0, 4.0]]}, {"predictions": [[2.5, 3.0], [3.5, 4.0]]}),
        ("half:predict", {"instances": [{"x": 2.0}]}, {"predictions": [3.0]}),
        ("half:predict", {"inputs": [2.0, 3.0]}, {"outputs": [3.0, 3.5]}),
        ("half:predict", {"inputs": {"x": 2.0}}, {"outputs": 3.0}),
        ("half/versions/1:predict", {"inputs": [2.0]}, {"outputs": [4.0]}),
        ("h%61lf/labels/old:predict", {"inputs": [2.0]}, {"outputs": [4.0]}),
        (
            "half:regress",
            {"signature_name": "regress", "examples": [{"x": 2.0}, {"x": [4.0]}]},
            {"results": [3.0, 4.0]},
        ),
        ("half:classify", {"signature_name": "classify", "examples": [{"x": 2.0}]}, {"results": [[["", 3.0]]]}),
        (
            "half:classify",
            {"signature_name": "labelled", "context": {"x": 2.0}, "examples": [{"n": [1, True]}, {"x": 4.0, "s": "a"}]},
            {"results": [[["low", 2.0], ["high", 3.0]], [["low", 4.0], ["high", 4.0]]]},
        ),
        ("zoo:predict", {"instances": [[1, 2, 3], [0, 0, 1]]}, {"predictions": [[6.0, 6.0], [1.0, 1.0]]}),
        (
            "zoo:predict",
            {"signature_name": "pair", "instances": [{"a": [3], "b": [1]}, {"b": [2], "a": [7]}]},
            {"predictions": [{"sum": [4.0], "difference": [2.0]}, {"sum": [9.0], "difference": [5.0]}]},
        ),
        (
            "zoo:predict",
            {"signature_name": "pair", "inputs": {"a": [[3]], "b": [[1]]}},
            {"outputs": {"sum": [[4.0]], "difference": [[2.0]]}},
        ),
        (
            "zoo:predict",
            {"signature_name": "blob", "instances": [{"b64": "AP8="}, "é", {"b64": "AP\n8"}]},
            {"predictions": [{"b64": "AP8="}, {"b64": "w6k="}, {"b64": "AP8="}]},
        ),
    ],
)
def test_answers(server, target, body, expected):
    assert server.rest(target, body) == (200, expected)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [0.1, math.inf, 3.0, math.nan, -math.inf, -0.0, 1e30]),
        ("float64", [0.1 + 0.2, math.nan, 5e-324]),
        ("float16", [0.5, math.inf]),
        ("bfloat16", [1.5]),
        ("int64", [2**63 - 1, -(2**63), 2**53 + 1]),
        ("uint64", [2**64 - 1]),
        ("int8", [[], []]),
        ("bool", [True, False]),
        ("string", ["", 'é"\n\0', "null NaN"]),
    ],
)
def test_values_come_back_exactly(server, dtype, values):
    assert repr(predict(server, dtype, inputs=values)) == repr((200, {"outputs": values}))


def test_a_number_too_large_for_a_float_is_infinite(server):
    for dtype in ("float32", "float16"):
        assert predict(server, dtype, inputs=[1e300, -1e300]) == (200, {"outputs": [math.inf, -math.inf]})
    assert "Warning" not in server.log


def test_a_repeated_brief_request_keeps_following_its_input(server):
    for x in range(40):
        assert server.rest("zoo:predict", {"instances": [[x, 1, 0]]}) == (200, {"predictions": [[x + 1, x + 1]]})


@pytest.mark.parametrize(
    ("target", "body", "code", "message"),
    [
        ("/v1/foo", None, 400, "Malformed request: GET /v1/foo"),
        ("/v1/models", None, 400, "Missing model name"),
        ("/index", None, 404, "Not Found"),
        ("half:predict", None, 400, "Malformed request"),
        ("half/versions/HELLO:regress", b"", 400, "Malformed request"),
        (f"half/versions/{2**64 - 1}:regress", b"", 400, "Failed to convert version"),
        ("foo:predict", {"instances": [1]}, 404, "Servable not found for request: Latest(foo)"),
        ("half/versions/9:predict", {"instances": [1]}, 404, "Servable not found for request: Specific(half, 9)"),
        ("half/labels/new:predict", {"instances": [1]}, 400, "Unrecognized servable version label: new"),
        ("foo", None, 404, "Could not find any versions of model foo"),
        ("half/versions/9", None, 404, "Could not find version 9 of model half"),
        ("half:predict", b"", 400, "JSON Parse error: The document is empty"),
        ("half:predict", b"instances = [1, 2]", 400, "JSON Parse error: Invalid value"),
        ("half:predict", b'{"inputs": [NaN, "\xff"]}', 400, "JSON Parse error"),
        ("half:predict", b'{"inputs": [NaN], "signature_name": "\\ud800"}', 400, "not found in signature def"),
        ("half:predict", b"[" * 100_000, 400, "JSON Parse error"),
        ("half:predict", b"[NaN," + b"[" * 100_000, 400, "nested too deeply"),
        ("half:predict", b'{"inputs":' + b"[" * 1000 + b"]" * 1000 + b"}", 400, "more deeply than the limit of 32"),
        ("half:predict", b"[" * 1000 + b"]" * 1000, 400, "Is not object"),
        ("half:predict", {}, 400, "Missing 'inputs' or 'instances' key"),
        ("half:predict", {"inputs": 1, "instances": [1]}, 400, "only one of 'inputs' or 'instances'"),
        ("half:predict", {"instances": []}, 400, "No values in 'instances' array"),
        ("half:predict", {"instances": 1}, 400, "'instances' to be an list/array"),
        ("half:predict", {"instances": [1], "signature_name": 1}, 400, "'signature_name' key must be a string"),
        ("half:predict", {"instances": [1], "signature_name": "x"}, 400, 'Serving signature name: "x" not found'),
        ("half:predict", {"instances": [1, 2, "3"]}, 400, "element: 2 of 'instances' list. Error: INVALID_ARGUMENT"),
        ("half:predict", {"instances": [True]}, 400, "JSON Value: true Type: True is not of expected type: float"),
        ("half:predict", {"instances": [[1], [1, 2]]}, 400, "Expecting tensor size: 1 but got: 2"),
        ("half:predict", {"instances": [[1], [[1]]]}, 400, "Expecting shape [1] but got: [1,1]"),
        ("half:predict", {"instances": [1, {"x": 1}]}, 400, "Expecting value/list but got object at item 1"),
        ("half:predict", {"instances": [{"x": 1}, 1]}, 400, "Expecting object but got list at item 1"),
        ("half:predict", {"instances": [{"z": 1}]}, 400, "JSON object: does not have named input: z"),
        ("half:predict", {"inputs": [[1], [1, 2]]}, 400, "Encountered list at unexpected size: 2 at level: 1"),
        ("half:predict", {"inputs": [1, [1]]}, 400, "Encountered list at unexpected level"),
        ("half:predict", {"inputs": [[1], 1]}, 400, "found at incorrect level"),
        ("half:predict", {"inputs": {"z": 1}}, 400, "Missing named input: x in 'inputs' object."),
        ("zoo:predict", {"instances": [[1, 2]]}, 400, "the input 'x' has shape [1, 2], but is declared as [1, 3]"),
        ("zoo:predict", {"signature_name": "pair", "instances": [1]}, 400, "instances is a plain list"),
        ("zoo:predict", {"signature_name": "pair", "instances": [{"a": 1}]}, 400, "keys must be equal to: a,b"),
        ("zoo:predict", {"signature_name": "int32", "inputs": [1.0]}, 400, "is not of expected type: int32"),
        ("zoo:predict", {"signature_name": "uint8", "inputs": [0, 256]}, 400, "JSON Value: 256 Type: Number"),
        ("zoo:predict", {"signature_name": "int64", "inputs": [2**63]}, 400, "is not of expected type: int64"),
        ("zoo:predict", {"signature_name": "blob", "inputs": [{"b64": "*"}]}, 400, "Unable to base64 decode"),
        ("zoo:predict", {"signature_name": "complex64", "inputs": [1]}, 501, "to type: complex64"),
        ("zoo:predict", {"signature_name": "abort", "inputs": [1]}, 409, "enough"),
        ("zoo:predict", {"signature_name": "read", "inputs": "saved_model.pb"}, 403, "none of the model's assets"),
        ("half:regress", {"signature_name": "regress"}, 400, "key 'examples' is expected and was not found"),
        ("half:regress", {"examples": [1]}, 400, "Example must be JSON object but got JSON Number"),
        ("half:regress", {"examples": [{"x": [1.0, 1]}]}, 400, "Unexpected element type in feature: x"),
        ("half:regress", {"examples": [{"x": None}]}, 400, "unexpected JSON type: Null"),
        ("half:regress", {"examples": [{"x": 2**63}]}, 400, "Only int64 is supported"),
        ("half:regress", {"examples": [{"x": 1.0}]}, 400, "No regression inputs found"),
        ("half:regress", {"signature_name": "regress", "examples": [{"y": 1.0}]}, 400, "x"),
        ("half:classify", {"signature_name": "regress", "examples": [{}]}, 400, 'one of "classes" or "scores"'),
        ("half:classify", {"context": {"x": "a" * 9000}, "examples": [{}] * 900}, 413, "passes the limit"),
    ],
    ids=lambda x: str(x)[:40],
)
def test_errors(server, target, body, code, message):
    status, answer = server.rest(target, body)
    assert (status, list(answer)) == (code, ["error"]) and message in answer["error"], answer


def test_large_lists_of_numbers(server):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 2000)).astype(np.float32)
    rows = [{"a": x, "b": y} for x, y in zip(a.tolist(), b.tolist())]
    assert np.array_equal(
        np.float32([x["sum"] for x in predict(server, "pair", instances=rows)[1]["predictions"]]), a + b
    )
    assert np.array_equal(np.float32(predict(server, "float32", instances=a.tolist())[1]["predictions"]), a)
    integers = np.arange(2**62, 2**62 + 6000).reshape(1000, 2, 3).tolist()
    assert predict(server, "int64", inputs={"x": integers}) == (200, {"outputs": integers})
    assert "not of expected type: int32" in predict(server, "int32", inputs=integers)[1]["error"]
    # As many numbers as a rectangle has, but no rectangle.
    integers[5][0].append(integers[5][1].pop())
    assert "unexpected size: 4" in predict(server, "int64", inputs=integers)[1]["error"]
    assert "unexpected size: 0" in predict(server, "int64", inputs=[[2**62]] * 4000 + [[]])[1]["error"]
    assert "not of expected type" in predict(server, "float32", inputs=[0.123456] * 9000 + [None])[1]["error"]


def test_gzip(server):
    def send(body, encoding="gzip"):
        return server.rest("half:predict", body, headers={"Content-Encoding": encoding})

    assert send(gzip.compress(b'{"inputs": [2]}')) == (200, {"outputs": [3.0]})
    assert send(gzip.compress(b'{"inputs": [2]}')[:-3])[0] == send(b"{}")[0] == send(b"{}", "br")[0] == 400
    assert send(gzip.compress(b" " * 1_000_001))[0] == 413


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.rest_port)) as client:
        client.sendall(b"POST /v1/models/half:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 1000001\r\n\r\n")
        assert client.recv(99).startswith(b"HTTP/1.1 413")
    connection = server.connect()
    connection.request("POST", "/v1/models/half:predict", iter([b" " * 100_000] * 11))
    assert connection.getresponse().status == 413


def test_slow_clients_hold_no_thread_and_no_place_in_the_queue(server):
    head = b"POST /v1/models/half:predict HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 13\r\n\r\n"
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", server.rest_port))) for _ in range(10)]
        for client in clients:
            client.sendall(head)
            assert client.recv(99).startswith(b"HTTP/1.1 100")
            client.sendall(b'{"inputs"')
        assert predict(server, "blob", inputs=["a"])[0] == 200
        clients[0].sendall(b": 2}")
        assert clients[0].recv(99).startswith(b"HTTP/1.1 200")


def test_status(server):
    def status(*versions):
        ok = {"error_code": "OK", "error_message": ""}
        return 200, {"model_version_status": [{"version": x, "state": "AVAILABLE", "status": ok} for x in versions]}

    assert server.rest("half") == status("123", "1")
    assert server.rest("half/versions/123") == status("123")
    assert server.rest("half/labels/old") == status("1")
    assert server.rest("/healthz") == server.rest("/readyz") == (200, {})


@pytest.mark.parametrize(("name", "folder"), [("half", "00000123"), ("zoo", "1")])
def test_metadata_is_protobufs_json_of_the_files_signatures(server, models, name, folder):
    from google.protobuf.json_format import MessageToDict
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel.FromString((models / name / folder / "saved_model.pb").read_bytes()).meta_graphs[0]
    options = {"always_print_fields_with_no_presence": True, "preserving_proto_field_name": True}
    expected = {key: MessageToDict(x, **options) for key, x in saved.signature_def.items()}
    assert server.rest(f"{name}/metadata")[1] == {
        "model_spec": {"name": name, "signature_name": "", "version": str(int(folder))},
        "metadata": {"signature_def": {"signature_def": expected}},
    }


def test_cors(server):
    response = server.http("/v1/models/half:predict", method="OPTIONS", headers={"Origin": "http://localhost"})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, "*")
    assert server.http("/v1/models/half:predict", method="OPTIONS").status == 400


def test_metrics_and_logs_hold_nothing_of_a_request(server):
    server.rest("half:predict", {"inputs": [1]})
    server.rest("secret:predict", {"inputs": [1]})
    server.rest("half:predict", {"inputs": ["secret"]})
    with socket.create_connection(("127.0.0.1", server.rest_port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\nsecret\r\n\r\n")
        assert b"400" in client.recv(99)
    page = server.http("/monitoring/prometheus/metrics").content.decode()
    assert "# TYPE :tensorflow:serving:request_latency histogram" in page
    assert ':tensorflow:serving:request_count{model_name="half",status="INVALID_ARGUMENT"}' in page
    assert ':tensorflow:serving:request_latency_count{API="Predict",entrypoint="REST",model_name="half"}' in page
    assert "secret" not in page + server.log
    assert "no effect here: --flush_filesystem_caches" in server.log


def test_json_past_the_limit_on_values_is_not_parsed():
    from tensorkiln.serving.limits import MAX_JSON_VALUES
    from tensorkiln.serving.rest.json_text import check_size
    from tensorkiln.serving.status import TooLargeError

    check_size(json.dumps("a" * (MAX_JSON_VALUES + 1)).encode())
    with pytest.raises(TooLargeError):
        check_size(b"[]," * (MAX_JSON_VALUES // 2 + 1))
