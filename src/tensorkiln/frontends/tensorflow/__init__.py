"""The front end for TensorFlow's own formats: SavedModel, MetaGraphDef and GraphDef."""

from tensorkiln.frontends.tensorflow.outline import Tags
from tensorkiln.frontends.tensorflow.source import TensorFlowSource, read_source, tags_of

__all__ = ["Tags", "TensorFlowSource", "read_source", "tags_of"]
