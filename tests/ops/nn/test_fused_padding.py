from support.differential import Row, floats, table

IMAGE = floats(2, 5, 7, 3)

MARGINS = [[0, 0], [1, 2], [2, 1], [0, 0]]

# One image, since TensorFlow repeats the first result for the rest of a batch.
test_fused_convolutions = table(
    *(
        Row(op, IMAGE[:1], *size, MARGINS, floats(3, 2, 3, 4), mode=mode, strides=[1, 2, 2, 1], padding=padding)
        for op, size in [("FusedPadConv2D", []), ("FusedResizeAndPadConv2D", [[9, 6]])]
        for mode, padding in [("REFLECT", "VALID"), ("SYMMETRIC", "SAME")]
    ),
)
