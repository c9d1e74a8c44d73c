"""Random ops. A seeded one gives the bits of TensorFlow's CPU kernel, or of XLA where the algorithm is ThreeFry."""
