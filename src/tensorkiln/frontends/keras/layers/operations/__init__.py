"""The layers that stand for one op or function, as Keras records them when a model applies it to tensors."""
