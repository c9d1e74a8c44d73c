"""Each kind of malformed graph is refused on every engine, with its node and its cause."""

import pytest

import tensorkiln
from tensorkiln import errors
from tensorkiln.runtime.session import ENGINES

SOUND = """
    node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
    node { name: "zero" op: "Const" attr { key: "dtype" value { type: DT_INT32 } }
           attr { key: "value" value { tensor { dtype: DT_INT32 int_val: 0 } } } }
    node { name: "both" op: "Pack" input: ["x", "x"] attr { key: "N" value { i: 2 } }
           attr { key: "T" value { type: DT_FLOAT} } attr { key: "axis" value { i: 0 } } }
    node { name: "most" op: "ArgMax" input: ["both", "zero"] attr { key: "T" value {type: DT_FLOAT } } }
    node { name: "y" op: "PartitionedCall" input: "most" attr { key: "f" value { func { name: "Negated" } } }
           attr { key: "Tin" value { list { type: DT_INT64 } } }
           attr { key: "Tout" value { list { type: [DT_INT64] } } } }
    library { function {
      signature { name: "Negated" input_arg { name: "a" type: DT_INT64 } output_arg { name: "b" type: DT_INT64 } }
      node_def { name: "minus" op: "Neg" input: "a" attr { key: "T" value { type: DT_INT64 } } }
      ret { key: "b" value: "minus:y:0" }
    } }
    versions { producer: 100 }
"""

# What is replaced, by what, the node at fault, and the cause.
FAULTS = [
    ("value { i: 0 }", 'value { s: "0" }', "both", "'axis' is of the kind string, but must be of the kind int"),
    ("value { i: 0 }", "value { list { i: 0 } }", "both", r"'axis' is of the kind list\(int\)"),
    ("value { i: 0 }", "value { }", "both", "'axis' is empty"),
    ("type: DT_FLOAT}", "type: DT_INVALID }", "both", "'T' is unset"),
    ('key: "N"', 'key: "M"', "both", "'N' is missing"),
    ("i: 2", "i: -2", "both", "N is -2"),
    ("i: 2", "i: 4000000000", "both", "N is 4000000000"),
    ('["x", "x"]', '["x"]', "both", "has 1 inputs, but needs 2"),
    ('["x", "x"]', '["x", "zero"]', "both", "values must be float32, but 'zero:0' is int32"),
    ('["x", "x"]', '["x", "z"]', "both", "needs the node 'z'"),
    ('["x", "x"]', '["x", "both"]', "both", "cycle"),
    ('["both", "zero"]', '["both:1", "zero"]', "most", "no tensor 'both:1'"),
    (
        "{type: DT_FLOAT } }",
        '{type: DT_FLOAT } } attr { key: "Tidx" value { type: DT_FLOAT } }',
        "most",
        "Tidx is float32",
    ),
    ("dtype: DT_INT32 int_val", "dtype: DT_INT64 int64_val", "zero", "value is int64, but its dtype is int32"),
    ('op: "Pack"', 'op: "AssignAdd"', "both", "ref must be a reference to a variable"),
    ('key: "f"', 'key: "g"', "y", "'f' is missing"),
    ('func { name: "Negated"', 'func { name: "Other"', "y", "no function 'Other'"),
    ("[DT_INT64]", "[DT_INT64, DT_BOOL]", "y", "'Negated' returns 1 results, but here it needs 2"),
    ("[DT_INT64]", "[DT_BOOL]", "y", "'Negated' returns int64 as result 0, but here it is bool"),
    ('"a" type: DT_INT64', '"a" type: DT_HALF', "y", "'Negated' takes float16 as argument 0"),
    ('"Neg" input: "a"', '"Neg" input: ["a", "a"]', "minus", "has 2 inputs, but needs 1"),
]


def run(tmp_path, text, engine):
    (tmp_path / "graph.pbtxt").write_text(text)
    return tensorkiln.load(tmp_path / "graph.pbtxt", engine=engine).run("y:0", {"x": 1.0})


def test_the_graph_is_sound_to_begin_with(tmp_path):
    assert run(tmp_path, SOUND, "dataflow") == 0


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("old", "new", "node", "cause"), FAULTS)
def test_a_malformed_graph(tmp_path, engine, old, new, node, cause):
    assert SOUND.count(old) == 1
    with pytest.raises((errors.InvalidArgumentError, errors.NotFoundError), match=cause) as caught:
        run(tmp_path, SOUND.replace(old, new), engine)
    assert caught.value.node_name == node
