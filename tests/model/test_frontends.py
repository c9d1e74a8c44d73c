"""What the model needs of a front end, and what TensorFlow's front end tells the packages above it."""

from dataclasses import field

import numpy as np
from support.saved_files import write_saved_model

import tensorkiln
from tensorkiln.dtypes import F32
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.model_files import Fingerprint
from tensorkiln.frontends import read_source
from tensorkiln.frontends.source import NamedTensor, SignatureSpec, Source
from tensorkiln.frontends.state import NamedVariable, SavedState, SavePlan, VariablePart
from tensorkiln.frontends.tensorflow import tags_of
from tensorkiln.graph.nodes import Endpoint, Node
from tensorkiln.model import loading
from tensorkiln.support.records import dataclass

WEIGHT = Node("w", "VarHandleOp", attrs={"dtype": F32, "shape": (2,), "shared_name": "w", "container": ""})
NODES = [
    WEIGHT,
    Node("x", "Placeholder", attrs={"dtype": F32, "shape": (2,)}),
    Node("read", "ReadVariableOp", (Endpoint("w"),), attrs={"dtype": F32}),
    Node("y", "Mul", (Endpoint("x"), Endpoint("read")), attrs={"T": F32}),
]


@dataclass(frozen=True)
class InMemorySource(Source):
    """A format that has no GraphDef, tags, saver or init op."""

    saved: dict = field(default_factory=dict)

    @property
    def variables(self):
        return {"layer/kernel": NamedVariable([VariablePart(WEIGHT)])}

    def read_assets(self):
        return Assets()

    def read_state(self):
        return SavedState([(WEIGHT, np.float32([2, 3]))], None, "state")

    def initializer(self):
        return None

    def initializer_nodes(self):
        return []

    def plan_save(self):
        return SavePlan(None, lambda path, variables, results: self.saved.update(variables))

    def saver_nodes(self):
        return ()

    def separate_checkpoint(self):
        return None


def test_a_model_of_another_format_runs_and_is_saved(tmp_path, monkeypatch):
    spec = tensorkiln.TensorSpec(F32, (2,))
    signature = SignatureSpec({"x": NamedTensor("x:0", spec)}, {"y": NamedTensor("y:0", spec)}, {})
    nodes, ops = {node.name: node for node in NODES}, {node.name: node.op for node in NODES}
    source = InMemorySource(tmp_path, "memory", nodes, ops, {"scale": signature}, None, Fingerprint("in memory", {}))
    monkeypatch.setattr(loading, "read_source", lambda *arguments: source)
    model = tensorkiln.load(tmp_path)
    assert model.signatures["scale"](x=[10, 100])["y"].tolist() == [20, 300]
    model.variables["layer/kernel"] = [4, 5]
    model.save_checkpoint(tmp_path / "weights")
    assert {name: value.tolist() for name, value in source.saved.items()} == {"layer/kernel": [4, 5]}
    assert tags_of(source) == ([], [])


def test_only_a_checkpoint_that_is_not_the_saved_model_s_own_is_separate(tmp_path):
    folder, prefix = write_saved_model(tmp_path / "model"), tmp_path / "later" / "weights"
    assert read_source(folder, None, None).separate_checkpoint() is None
    tensorkiln.load(folder).save_checkpoint(prefix)
    assert read_source(folder, None, prefix).separate_checkpoint() == prefix
