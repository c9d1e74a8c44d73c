import json

from support.differential import Row, rejected, table

FEATURES = {
    "z": {"int64List": {"value": ["-1", 2]}},
    "a": {"float_list": {"value": [1.5, "NaN"]}},
    "m": {"bytesList": {"value": ["YWJj", ""]}},
    "none": {},
    "empty": {"floatList": {}},
}

test_json_examples = table(
    Row("DecodeJSONExample", json.dumps({"features": {"feature": FEATURES}})),
    Row("DecodeJSONExample", [["{}", '{"features": {}}']]),
    *(rejected("DecodeJSONExample", text) for text in ("{]", "[]", '{"other": 1}', '{"features": {"feature": 3}}')),
)
