"""What each built-in layer computes at inference. Importing a module registers its layers."""

from tensorkiln.frontends.keras.layers import (
    activation,
    applications,
    attention,
    convolution,
    core,
    merging,
    models,
    normalization,
    pooling,
    regularization,
    reshaping,
)
from tensorkiln.frontends.keras.layers.operations import op_layers
from tensorkiln.frontends.keras.layers.preprocessing import audio, categories, images, lookup, text
from tensorkiln.frontends.keras.layers.recurrent import cells, sequences
