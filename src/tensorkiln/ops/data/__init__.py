"""`tf.data` inside a graph. Pipelines run on the executor, an element at a time, in the thread that asks for one."""
