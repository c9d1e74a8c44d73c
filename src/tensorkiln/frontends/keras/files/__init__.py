"""Reads Keras's file formats as plain data: a configuration, stored weights and vocabularies."""
