"""Builds a graph of TensorFlow's ops from tensors with partly known shapes. It knows nothing of layers."""
