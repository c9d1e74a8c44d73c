"""The message classes of schema.proto."""

from pathlib import Path

from tensorkiln.formats.schemas import read_schema

_class = read_schema(Path(__file__).with_name("schema.proto"), "tensorkiln.serving")

BatchingParameters = _class("BatchingParameters")
ClassificationResponse = _class("ClassificationResponse")
ExamplesRequest = _class("ExamplesRequest")
GetModelMetadataRequest = _class("GetModelMetadataRequest")
GetModelMetadataResponse = _class("GetModelMetadataResponse")
GetModelStatusRequest = _class("GetModelStatusRequest")
GetModelStatusResponse = _class("GetModelStatusResponse")
ModelServerConfig = _class("ModelServerConfig")
ModelSpec = _class("ModelSpec")
MonitoringConfig = _class("MonitoringConfig")
MultiInferenceRequest = _class("MultiInferenceRequest")
MultiInferenceResponse = _class("MultiInferenceResponse")
PredictRequest = _class("PredictRequest")
PredictResponse = _class("PredictResponse")
PredictionLog = _class("PredictionLog")
RegressionResponse = _class("RegressionResponse")
ReloadConfigRequest = _class("ReloadConfigRequest")
ReloadConfigResponse = _class("ReloadConfigResponse")
SSLConfig = _class("SSLConfig")
SignatureDefMap = _class("SignatureDefMap")
