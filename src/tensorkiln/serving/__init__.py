"""`tensorkiln serve`: TensorFlow Serving's protocols, flags and configuration files.

`rest/` and `rpc/` decode a request to a `Call`, the `Scheduler` runs it on a `Servable`, and `models/` keeps the right
versions loaded. One event loop does all the input and output, and a few threads run the models.
"""
