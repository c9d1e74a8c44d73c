"""Random ops. A seeded one gives the bits of TensorFlow's CPU kernel, or of XLA where the algorithm is ThreeFry."""

SEEDS = {"seed": 0, "seed2": 0}  # the attributes of every stateful random op
