"""Writes the JSON and the HTML page of `tensorkiln inspect`."""
