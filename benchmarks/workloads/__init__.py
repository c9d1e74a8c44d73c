"""Builds the benchmarks' models and inputs, and records TensorFlow's answers."""

import os

# These are read when TensorFlow and Keras are imported. The reference is TensorFlow without oneDNN.
os.environ.update(KERAS_BACKEND="tensorflow", TF_ENABLE_ONEDNN_OPTS="0", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
