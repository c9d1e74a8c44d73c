"""The ops that expose XLA's own operations. They clamp and drop indices as XLA does."""
