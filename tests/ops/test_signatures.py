"""Every registered signature agrees with TensorFlow's op registry."""

import pytest
from support.differential import tensorflow

from tensorkiln import dtypes, ops

# Our own form of an op, which the importer makes from old graphs.
PRIVATE = {"XlaVariadicSortLegacy"}
# Only TF-Text registers these.
PRIVATE |= {name for name, op in ops.all_ops().items() if op.modules[0].startswith("tokenizers.")}
# Ops of tf.contrib and Addons, which TensorFlow's registry lacks.
PRIVATE |= {"GatherTree", "Addons>GatherTree"}
# TensorFlow marks these as stateful, though they are not.
PURE = {"StatelessRandomGetAlg", "XlaDequantize"}
# It marks these as stateless, though they are random or read the outside world.
IMPURE = {"FractionalAvgPool", "FractionalMaxPool", "MatchingFiles", "ReadFile"}


def declared(argument):
    return argument.name, argument.type, argument.count_attr or "", argument.is_ref, argument.is_type_list


def plain_type(number):
    """The name of a dtype. A quantized type counts as its plain integer type."""
    return tensorflow().as_dtype(number).name.removeprefix("q")


def defined(argument):
    type = argument.type_attr or argument.type_list_attr or plain_type(argument.type)
    return argument.name, type, argument.number_attr, argument.is_ref, bool(argument.type_list_attr)


def converted(value, kind):
    if kind == "type":
        return plain_type(value)
    if kind == "shape":
        return None if value.unknown_rank else tuple(dim.size for dim in value.dim)
    if kind == "float":
        return pytest.approx(value)
    return value.decode() if kind == "string" else value


def default(attr):
    kind = attr.type.removeprefix("list(").removesuffix(")")
    field = {"string": "s", "int": "i", "float": "f", "bool": "b"}.get(kind, kind)
    if kind != attr.type:
        return [converted(value, kind) for value in getattr(attr.default_value.list, field)]
    return converted(getattr(attr.default_value, field), kind)


def comparable(value, kind):
    if kind.startswith("list("):
        return [comparable(item, kind[5:-1]) for item in value]
    return dtypes.name(value) if kind == "type" else value


@pytest.mark.parametrize("name", sorted(name for name in ops.all_ops().keys() - PRIVATE if not name.startswith("_")))
def test_signature_is_tensorflows(name):
    tensorflow()
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops  # noqa: F401
    from tensorflow.python.framework import op_def_registry

    ours, theirs = ops.lookup(name), op_def_registry.get(name)
    assert list(map(declared, ours.inputs)) == list(map(defined, theirs.input_arg))
    assert list(map(declared, ours.outputs)) == list(map(defined, theirs.output_arg))
    # TensorFlow does not mark every op that writes through a reference, or that is run only for its effect.
    may_have_effects = name in IMPURE or not ours.outputs or any(argument.is_ref for argument in ours.inputs)
    assert ours.stateful == (theirs.is_stateful and name not in PURE) or (ours.stateful and may_have_effects)

    # Old graphs lack some attributes that are required today, so we may have more defaults.
    attrs = {attr.name: attr for attr in theirs.attr if attr.type not in ("tensor", "func")}
    expected = {name: default(attr) for name, attr in attrs.items() if attr.HasField("default_value")}
    assert {
        name: comparable(value, attrs[name].type) for name, value in ours.defaults.items() if name in expected
    } == expected
    kinds = {attr.name: attr.type for attr in theirs.attr if attr.name in ours.attr_kinds}
    assert {name: str(ours.attr_kinds[name]) for name in kinds} == kinds
    assert {*ours.defaults, *ours.constraints} <= {attr.name for attr in theirs.attr}
    assert ours.host_memory | ours.shape_only <= {argument.name for argument in ours.inputs + ours.outputs}
