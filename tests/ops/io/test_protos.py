import numpy as np
from google.protobuf import descriptor_pb2
from support.differential import Row, extremes, integers, reference, rejected, table

from tensorkiln.dtypes import BOOL, F32, F64, I32, I64, STRING, U32, U64

KINDS = {
    **{"double": F64, "float": F64, "bool": BOOL, "bytes": STRING},
    **{"int32": I32, "sint32": I64, "sfixed32": I32, "uint32": U64, "fixed32": U32},
    **{"int64": I64, "sint64": I64, "sfixed64": I64, "uint64": U64, "fixed64": U64},
}
NAMES, TYPES = list(KINDS), list(KINDS.values())


def described(name):
    """Every kind of field is in three messages: repeated, packed, and alone with a default."""

    def fields(**options):
        common = ({"name": kind, "number": 30 - n, "type": f"TYPE_{kind.upper()}"} for n, kind in enumerate(KINDS))
        return [{**x, **{key: of(x["name"]) for key, of in options.items()}} for x in common]

    types = [
        {"name": "Repeated", "field": fields(label=lambda _: 3)},
        {"name": "Packed", "field": fields(label=lambda _: 3, options=lambda kind: {"packed": kind != "bytes"})},
        {
            "name": "Lone",
            "field": fields(label=lambda _: 1, default_value=lambda kind: "true" if kind == "bool" else "7"),
        },
    ]
    files = descriptor_pb2.FileDescriptorSet(file=[{"name": "test.proto", "message_type": types}])
    source = (b"bytes://" + files.SerializeToString()).decode(errors="surrogateescape")
    return {"message_type": name, "field_names": NAMES, "descriptor_source": source}


def column(dtype):
    if dtype == STRING:
        return np.array([[b"", b"\xff\0", b"abc"]] * 4, object)
    return np.resize(extremes(dtype) if dtype.kind in "iu" else integers(7).astype(dtype), (4, 3))


SIZES, VALUES = integers(4, len(KINDS), low=0, high=4), list(map(column, TYPES))
ENCODINGS = [Row("EncodeProto", SIZES, VALUES, **described(name)) for name in ("Repeated", "Packed")]
ENCODED = np.array([reference(row)[0] for row in ENCODINGS])
FLOAT_LIST = {"message_type": "tensorflow.FloatList", "field_names": ["value"]}

test_protos = table(
    *ENCODINGS,
    *(Row("DecodeProtoV2", ENCODED, output_types=TYPES, **described(name)) for name in ("Repeated", "Packed")),
    Row("DecodeProtoV2", ENCODED[0], output_types=TYPES, **described("Lone")),
    Row("DecodeProtoV2", ENCODED, output_types=TYPES, sanitize=True, **described("Repeated")),
    Row("DecodeProtoV2", ["sint32: -4 bytes: 'x'", ""], output_types=TYPES, message_format="text", **described("Lone")),
    Row("DecodeProtoV2", np.array(b"\x13\x0b\x0c\x14\r\0\0\xc0?", object), output_types=[F32], **FLOAT_LIST),
    Row("EncodeProto", [[2]], [[[1.0, 2.0, 3.0]]], **FLOAT_LIST),
    rejected("DecodeProtoV2", np.array(b"\n\x09ab", object), output_types=[F32], **FLOAT_LIST),
    rejected("DecodeProtoV2", "", output_types=[I32], **FLOAT_LIST),
    rejected("DecodeProtoV2", "", output_types=TYPES, **described("Other")),
    rejected("DecodeProtoV2", "", output_types=[F32], **FLOAT_LIST | {"field_names": ["other"]}),
    rejected("EncodeProto", [[4]], [[[1.0, 2.0, 3.0]]], **FLOAT_LIST),
)
