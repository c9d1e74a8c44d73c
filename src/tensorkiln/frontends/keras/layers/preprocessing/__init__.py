"""The preprocessing layers."""
