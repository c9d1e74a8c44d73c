"""The stated limits, which docs/reliability.md lists. Each lies well above what real models need."""

# In a file, and in one request with every call counted each time it is made.
MAX_NODES = 5_000_000
# In one compiled program, with its calls inlined.
MAX_COMPILED_NODES = 1_000_000
# Of calls, branches and loops inside one another. Each level takes a few of Python's stack frames.
MAX_DEPTH = 100
MAX_COMPILED_DEPTH = 48

# Of the different sets of attributes with which one generic function is used.
MAX_INSTANCES = 1000
# Of the tensors in one input or output of a node, such as the values of a concatenation.
MAX_ARGUMENT_LENGTH = 1_000_000
# Of the entries in one dictionary of a StableHLO module, and of the types in one of its tuples.
MAX_MODULE_ITEMS = 10_000

MAX_RANK = 64  # NumPy's limit
# This also holds for a tensor that is fused away, since a kernel cannot be interrupted.
MAX_TENSOR_BYTES = 256 << 30
# Of an axis whose size comes from data, such as the number of rows that `Where` finds.
MAX_LATE_SIZE = (1 << 31) - 1
MAX_LIST_LENGTH = 1 << 27
# A few bytes in a file can ask for the last of several values to be repeated any number of times.
MAX_REPEATED_BYTES = 1 << 30
MAX_DECOMPRESSED_BYTES = 2 << 30
# Of a value that is computed at compile time, because a shape depends on it.
MAX_FOLDED_BYTES = 16 << 20

# Of a Keras model's layers, with a nested model's counted each time that it is called.
MAX_LAYER_CALLS = 100_000
# Of a table that follows from a Keras layer's options, such as a bank of mel filters.
MAX_DERIVED_BYTES = 256 << 20
