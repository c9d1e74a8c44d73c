"""`tensorkiln export`: a model as a C header, an object file and a file of weights."""
