"""TensorFlow's dataflow semantics, for what is not one program."""
