"""The CPU's kernels, and the choice among them."""
