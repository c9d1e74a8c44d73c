"""The layers that run along time."""
