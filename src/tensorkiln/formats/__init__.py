"""Bytes to and from plain data: protobuf messages, tensors, model files and checkpoints."""
