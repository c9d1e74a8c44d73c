"""Records, encodings, files and summaries."""
