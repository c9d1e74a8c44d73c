"""Runs TensorFlow models as native code, without TensorFlow."""
