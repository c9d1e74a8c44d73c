import threading

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.served_models import DTYPES, outputs_of, predict_request
from support.servers import PATIENCE, failure, wait_until
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub
from tensorflow_serving.apis.regression_pb2 import RegressionRequest

EXAMPLE = {"features": {"feature": {"x": {"float_list": {"value": [2.0]}}}}}
INPUT = {"example_list": {"examples": [EXAMPLE]}}
ENDLESS = predict_request("zoo", "spin", n=np.int64([2**62]))


@pytest.fixture
def stub(server):
    return PredictionServiceStub(server.channel)


def tensor(*shape, dtype="DT_FLOAT", **values):
    return TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **values)


def spec(response):
    return response.model_spec.name, response.model_spec.signature_name, response.model_spec.version.value


def task(signature, method, name="half"):
    return {"model_spec": {"name": name, "signature_name": signature}, "method_name": f"tensorflow/serving/{method}"}


def test_predict_by_version_label_and_socket(stub, models):
    request = predict_request("half", x=tensor(1, float_val=[2.0]))
    response = stub.Predict(request)
    assert response.outputs["y"] == tensor(1, float_val=[3.0]) and spec(response) == ("half", "serving_default", 123)
    request.model_spec.version.value = 1
    assert outputs_of(stub.Predict(request)) == {"y": [4.0]}
    request.model_spec.version_label = "old"
    with grpc.insecure_channel(f"unix:{models / 'grpc.sock'}") as channel:
        assert spec(PredictionServiceStub(channel).Predict(request))[2] == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_encodings_of_each_dtype(stub, dtype):
    x = tf.constant([b"a\0", b"", b"\xff"]) if dtype == "string" else tf.cast([1, 0, 100], dtype)
    content = TensorProto.FromString(tf.io.serialize_tensor(x).numpy())
    listed = stub.Predict(predict_request("zoo", dtype, x=content)).outputs["y"]
    assert not listed.tensor_content and listed.dtype == x.dtype.as_datatype_enum
    assert tf.io.parse_tensor(listed.SerializeToString(), dtype).numpy().tolist() == x.numpy().tolist()
    assert stub.Predict(predict_request("zoo", dtype, x=listed)).outputs["y"] == listed


def test_the_last_value_fills_a_tensor(stub):
    for values, expected in (([], [0, 0, 0]), ([1], [1, 1, 1]), ([1, 2], [1, 2, 2])):
        assert (
            outputs_of(stub.Predict(predict_request("zoo", "float32", x=tensor(3, float_val=values))))["y"] == expected
        )
    assert (
        outputs_of(stub.Predict(predict_request("zoo", "float32", x=tensor(99_999, float_val=[7]))))["y"]
        == [7] * 99_999
    )


def test_output_filter_and_warmup(stub):
    request = predict_request("zoo", "count", x=[1.0])
    assert outputs_of(stub.Predict(request)) == {"y": [2.0], "count": 4}  # Three were the warm-up's.
    request.output_filter.append("y")
    assert outputs_of(stub.Predict(request)) == {"y": [2.0]}
    request.output_filter.append("y")
    assert failure(stub.Predict, request) == ("INVALID_ARGUMENT", "duplicate output tensor alias: y")
    request.output_filter[1] = "z"
    assert "output tensor alias not found in signature: z" in failure(stub.Predict, request)[1]


@pytest.mark.parametrize(
    ("request_", "code", "message"),
    [
        (PredictRequest(), "INVALID_ARGUMENT", "Missing ModelSpec"),
        (predict_request(""), "INVALID_ARGUMENT", "ModelSpec has no name"),
        (predict_request("missing"), "NOT_FOUND", "Servable not found for request: Latest(missing)"),
        (predict_request("é\n" * 9000), "NOT_FOUND", "Servable not found"),
        (predict_request("half", "x"), "FAILED_PRECONDITION", 'Serving signature key "x" not found.'),
        (predict_request("half"), "INVALID_ARGUMENT", "input size does not match signature: 0!=1"),
        (predict_request("half", z=1.0), "INVALID_ARGUMENT", "input tensor alias not found in signature: z"),
        (predict_request("half", x=np.float64(1)), "INVALID_ARGUMENT", "to be float but double is provided"),
        (predict_request("half", x=tensor(1, dtype=0)), "INVALID_ARGUMENT", "tensor parsing error: x"),
        (predict_request("half", x=tensor(-1)), "INVALID_ARGUMENT", "tensor parsing error: x"),
        (predict_request("half", x=tensor(*[1] * 33)), "INVALID_ARGUMENT", "rank passes the limit"),
        (predict_request("half", x=tensor(2, tensor_content=b"1234")), "INVALID_ARGUMENT", "needs 8 bytes, not 4"),
        (predict_request("half", x=tensor(2**40, float_val=[1])), "RESOURCE_EXHAUSTED", "passes the limit"),
        (predict_request("half", x=tensor(2**62, 2**62, 0)), "RESOURCE_EXHAUSTED", "passes the limit"),
        (predict_request("half", x=np.ones(250_001, np.float32)), "RESOURCE_EXHAUSTED", "larger than max"),
        (
            predict_request("zoo", "blob", x=tensor(9000, dtype="DT_STRING", string_val=[b"a" * 9000])),
            "RESOURCE_EXHAUSTED",
            "last string is repeated",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_predict_errors(stub, request_, code, message):
    found = failure(stub.Predict, request_)
    assert found[0] == code and message in found[1], found


def test_bytes_that_are_no_request(server):
    method = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    assert failure(method, b"\xff\xff")[0] == "INVALID_ARGUMENT"


def test_classify_and_regress(stub):
    response = stub.Classify(
        ClassificationRequest(model_spec={"name": "half", "signature_name": "labelled"}, input=INPUT)
    )
    assert [(x.label, x.score) for x in response.result.classifications[0].classes] == [("low", 2.0), ("high", 3.0)]
    assert spec(response) == ("half", "labelled", 123)
    shared = {"example_list_with_context": {"examples": [{}, {}], "context": EXAMPLE}}
    request = RegressionRequest(model_spec={"name": "half", "signature_name": "regress"}, input=shared)
    assert [x.value for x in stub.Regress(request).result.regressions] == [3.0, 3.0]
    request.ClearField("input")
    assert failure(stub.Regress, request) == ("INVALID_ARGUMENT", "Input is empty.")
    request.model_spec.signature_name = "x"
    assert failure(stub.Regress, request) == ("INVALID_ARGUMENT", "No signature was found with the name: x")


def test_multi_inference(stub):
    tasks = [task("regress", "regress"), task("classify", "classify")]
    first, second = stub.MultiInference(MultiInferenceRequest(tasks=tasks, input=INPUT)).results
    assert first.regression_result.regressions[0].value == 3.0
    assert second.classification_result.classifications[0].classes[0].score == 3.0
    assert (spec(first), spec(second)) == (("half", "regress", 123), ("half", "classify", 123))
    for other, message in [
        (tasks[0], "Duplicate evaluation of signature: regress"),
        (task("classify", "classify", "zoo"), "must access the same model name"),
        (task("classify", "predict"), "Unsupported signature method_name"),
        (task("x", "classify"), "Requested signature not found in model graph: x"),
    ]:
        assert message in failure(stub.MultiInference, MultiInferenceRequest(tasks=[tasks[0], other], input=INPUT))[1]


def test_metadata_status_and_health(server, stub):
    response = stub.GetModelMetadata(
        GetModelMetadataRequest(model_spec={"name": "half"}, metadata_field=["signature_def"])
    )
    assert spec(response) == ("half", "", 123) and response.metadata["signature_def"].Unpack(found := SignatureDefMap())
    assert found.signature_def["regress"].method_name == "tensorflow/serving/regress"
    assert failure(stub.GetModelMetadata, GetModelMetadataRequest(model_spec={"name": "half"}))[0] == "INVALID_ARGUMENT"
    service = ModelServiceStub(server.channel)
    (status,) = service.GetModelStatus(GetModelStatusRequest(model_spec={"name": "zoo"})).model_version_status
    assert status == ModelVersionStatus(version=1, state="AVAILABLE", status={})
    assert failure(service.HandleReloadConfigRequest, ReloadConfigRequest())[0] == "PERMISSION_DENIED"
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def test_deadlines_stop_the_work_and_a_full_queue_refuses_more(server, stub):
    other = {"signature_name": "blob", "inputs": ["a"]}
    calls = [stub.Predict.future(ENDLESS, 1.5) for _ in range(7)]
    wait_until(lambda: any(call.done() for call in calls))
    assert server.rest("zoo:predict", other)[0] == 429
    assert server.rest("zoo")[0] == server.rest("zoo/metadata")[0] == 200
    assert sorted(call.code().name for call in calls) == ["DEADLINE_EXCEEDED"] * 6 + ["RESOURCE_EXHAUSTED"]
    wait_until(lambda: server.rest("zoo:predict", other)[0] == 200)


def test_calls_whose_message_never_comes_hold_no_thread(server, stub):
    done = threading.Event()

    def late():
        done.wait(PATIENCE)
        yield from ()

    method = server.channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
    calls = [method.future(late()) for _ in range(10)]
    assert outputs_of(stub.Predict(predict_request("zoo", "blob", x=[b"a"]), PATIENCE)) == {"y_bytes": [b"a"]}
    assert all(call.cancel() for call in calls)
    done.set()
