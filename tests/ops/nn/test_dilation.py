import numpy as np
from support.differential import Row, floats, table

from tensorkiln.dtypes import F32

IMAGE = floats(2, 5, 7, 3)

test_dilation_gradients = table(
    *(
        Row(op, image, kernel, floats(2, *size, 3), strides=[1, *steps, 1], rates=[1, *gaps, 1], padding=padding)
        for op in ("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
        for image, kernel in [(IMAGE, floats(2, 3, 3)), (IMAGE.round(), np.zeros((2, 3, 3), F32))]
        for steps, gaps, padding, size in [((1, 2), (1, 1), "SAME", (5, 4)), ((1, 1), (2, 2), "VALID", (3, 3))]
    ),
)
