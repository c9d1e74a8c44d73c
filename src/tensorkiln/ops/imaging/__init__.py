"""Arithmetic on images: resizing, warping and colours."""
