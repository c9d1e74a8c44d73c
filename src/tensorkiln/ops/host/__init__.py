"""Host kernels, in NumPy, for what HLO cannot say: strings, tables, files' formats and shapes that depend on data."""
