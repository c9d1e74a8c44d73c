"""Runs compiled images in this process."""
