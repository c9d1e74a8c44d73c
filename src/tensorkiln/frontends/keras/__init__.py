"""Reads Keras's files without Keras, and builds the graph of TensorFlow's ops that the model's export would have."""
