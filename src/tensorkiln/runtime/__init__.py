"""Runs requests: as one program, as clusters, or node by node."""
