"""Checks that one native program gives TensorFlow's answers for inputs of several shapes."""

from support.twins import tf1, twins


def assert_one_program(build, *inputs, tolerance=None):
    """Runs `build(x)` on each input in turn. The axes of `x` in which the inputs differ are open."""
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in inputs))]
    with twins(native=True) as both:
        placeholder = tf1.placeholder(inputs[0].dtype, shape)
        fetches = build(placeholder)
        for x in inputs:
            both.agree(fetches, {placeholder: x}, tolerance)
        assert len(both.backend.computations) == 1
