"""Lists, TensorArrays, optionals and maps."""
