"""Opens a case's model in tensorkiln, or in TensorFlow (the reference), behind the interface of a Session."""

from __future__ import annotations

from pathlib import Path
from typing import Any


class Tensorkiln:
    def __init__(self, model: Path, load: dict[str, Any]) -> None:
        import tensorkiln

        self.model = tensorkiln.load(model, **load)

    def run(self, fetches: list[str], feeds: dict[str, Any]) -> list[Any]:
        return self.model.run(fetches, feeds)

    def call(self, signature: str, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.model.signatures[signature](**inputs)


class TensorFlow:
    """A tf.compat.v1.Session, which opens every format that the cases use."""

    def __init__(self, model: Path, load: dict[str, Any]) -> None:
        import tensorflow.compat.v1 as tf
        from google.protobuf import text_format

        self.session = tf.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            if model.is_dir():
                tags = load.get("tags", ["serve"])
                meta = tf.saved_model.load(self.session, tags, str(model), clear_devices=True)
                self.signatures = meta.signature_def
            elif model.suffix == ".meta":
                saver = tf.train.import_meta_graph(str(model), clear_devices=True)
                saver.restore(self.session, str(load.get("checkpoint", model.with_suffix(""))))
            else:
                graph = tf.GraphDef()
                if model.suffix == ".pbtxt":
                    text_format.Parse(model.read_text(), graph)
                else:
                    graph.ParseFromString(model.read_bytes())
                for node in graph.node:
                    node.device = ""
                tf.import_graph_def(graph, name="")

    def run(self, fetches: list[str], feeds: dict[str, Any]) -> list[Any]:
        return self.session.run(fetches, feeds)

    def call(self, signature: str, inputs: dict[str, Any]) -> dict[str, Any]:
        definition = self.signatures[signature]
        fetches = {key: info.name for key, info in definition.outputs.items()}
        return self.session.run(fetches, {definition.inputs[k].name: v for k, v in inputs.items()})
