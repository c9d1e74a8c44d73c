"""Computations whose shapes hold open sizes, and how to make ordinary ones from them."""
