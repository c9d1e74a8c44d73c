"""Quantisation, both real and simulated in floats."""
