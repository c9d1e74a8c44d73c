"""Takes the measurements of `tensorkiln bench`."""
