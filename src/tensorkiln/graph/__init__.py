"""TensorFlow graphs and functions, and analyses of them."""
