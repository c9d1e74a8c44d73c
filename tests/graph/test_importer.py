import pytest

from tensorkiln import dtypes, errors, ops
from tensorkiln.formats import messages
from tensorkiln.graph.importer import import_nodes
from tensorkiln.graph.nodes import Endpoint


def nodes_of(text):
    return import_nodes(messages.parse_text(messages.GraphDef, text.encode()), ops.lookup, {}, ())


def test_inputs_attributes_and_defaults():
    node = nodes_of("""
        node {
          name: "y" op: "MatMul" input: ["a", "b:1", "^c"] device: "/gpu:7" experimental_type { type_id: TFT_ANY }
          attr { key: "T" value { type: DT_FLOAT_REF } }
          attr { key: "transpose_b" value { b: true } }
          attr { key: "from_the_future" value { list { s: ["a", "b"] } } }
          attr { key: "_class" value { list { s: "loc:@a" } } }
        }""")["y"]
    assert (node.inputs, node.controls) == ((Endpoint("a"), Endpoint("b", 1)), ("c",))
    assert (node.attrs["T"], node.attrs["transpose_a"], node.attrs["transpose_b"]) == (dtypes.F32, False, True)
    assert node.attrs["from_the_future"] == ["a", "b"]
    assert "_class" not in node.attrs


@pytest.mark.parametrize(("producer", "shape"), [(0, None), (21, None), (22, ())])
def test_an_empty_placeholder_shape_was_once_unknown(producer, shape):
    node = 'node { name: "x" op: "Placeholder" attr { key: "shape" value { shape {} } } }'
    assert nodes_of(f"{node} versions {{ producer: {producer} }}")["x"].attrs["shape"] == shape


def test_a_sort_with_its_dimension_as_an_attribute():
    nodes = nodes_of('node { name: "s" op: "XlaVariadicSort" attr { key: "dimension" value { i: 0 } } }')
    assert nodes["s"].op == "XlaVariadicSortLegacy"


GENERIC = """
    node { name: "call" op: "Best" input: "x" attr { key: "T" value { type: DT_DOUBLE } } }
    library { function {
      signature { name: "Best" input_arg { name: "x" type_attr: "T" } output_arg { name: "at" type: DT_INT32 } }
      node_def { name: "top" op: "TopKV2" input: ["x", "k:output:0"] attr { key: "T" value { placeholder: "T" } } }
      node_def { name: "k" op: "Const" }
      ret { key: "at" value: "top:indices:0" }
    } }"""


def test_a_generic_function_used_as_an_op():
    call = nodes_of(GENERIC)["call"]
    assert (call.op, call.attrs["Tin"], call.attrs["Tout"]) == ("StatefulPartitionedCall", [dtypes.F64], [dtypes.I32])
    function = call.attrs["f"].function
    assert (function.arguments, function.results) == (("x",), (Endpoint("top", 1),))
    assert function.nodes["top"].inputs == (Endpoint("x"), Endpoint("k"))
    assert function.nodes["top"].attrs["T"] == dtypes.F64


def test_a_function_that_uses_what_it_does_not_define():
    callee = nodes_of(GENERIC.replace("top:indices:0", "top:indices:1"))["call"].attrs["f"]
    with pytest.raises(errors.InvalidArgumentError, match="'Best' uses 'top:indices:1'"):
        callee.read()


def test_the_order_of_an_unknown_ops_outputs_is_never_guessed():
    text = GENERIC.replace("TopKV2", "Mine").replace('op: "Const"', 'op: "Neg" input: "top:values:0"')
    text = text.replace("k:output:0", "x")
    assert nodes_of(text)["call"].attrs["f"].function.nodes["top"].op == "Mine with outputs in an unknown order"
    outputs = 'op { name: "Mine" output_arg { name: "values" } output_arg { name: "indices" } }'
    meta = f"meta_info_def {{ stripped_op_list {{ {outputs} }} }} graph_def {{ {text} }}"
    meta = messages.parse_text(messages.MetaGraphDef, meta.encode())
    described = import_nodes(meta.graph_def, ops.lookup, {}, meta.meta_info_def.stripped_op_list.op)
    assert described["call"].attrs["f"].function.results == (Endpoint("top", 1),)


def test_a_bad_node_matters_only_when_it_is_needed():
    nodes = nodes_of("""
        node { name: "bad" op: "Const" attr { key: "value" value { tensor { dtype: DT_FLOAT tensor_content: "a" } } } }
        node { name: "good" op: "NoOp" }""")
    assert nodes["good"].op == "NoOp"
    with pytest.raises(errors.InvalidArgumentError, match=r"node 'bad' \(Const\).*needs 4 bytes"):
        nodes["bad"]


def test_two_nodes_of_one_name():
    with pytest.raises(errors.InvalidArgumentError, match="two nodes are named 'a'"):
        nodes_of('node { name: "a" op: "NoOp" }' * 2)


def test_a_function_that_hands_itself_ever_new_attributes():
    last = 'value { placeholder: "a" }'
    wrapped = f'func {{ name: "F" attr {{ key: "a" {last} }} attr {{ key: "b" {last} }} }}'
    nodes = nodes_of(f"""
        node {{ name: "call" op: "F" attr {{ key: "a" value {{ i: 0 }} }} }}
        library {{ function {{
          signature {{ name: "F" }}
          node_def {{ name: "call" op: "F" attr {{ key: "a" value {{ {wrapped} }} }} }}
        }} }}""")
    node = nodes["call"]
    with pytest.raises(errors.ResourceExhaustedError, match="'F' is used with over 1000 sets of attributes"):
        for _ in range(1000):
            node = node.attrs["f"].function.nodes["call"]


def test_tensor_attributes_that_print_alike_make_different_instances():
    call = (
        """node {{ name: "{}" op: "F" attr {{ key: "a" value {{ tensor {{ dtype: DT_DOUBLE double_val: {} }} }} }} }}"""
    )
    calls = call.format("a", 1.0) + call.format("b", 1.0) + call.format("c", 1 + 1e-12)
    a, b, c = (x.attrs["f"] for x in nodes_of(calls + 'library { function { signature { name: "F" } } }').values())
    assert a is b is not c
