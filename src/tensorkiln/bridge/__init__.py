"""From TensorFlow graphs to HLO."""
