"""Finds, loads, warms and retires the versions of models."""
