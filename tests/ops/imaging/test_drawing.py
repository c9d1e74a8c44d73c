import numpy as np
from support.differential import Row, floats, rejected, table

OUTLINES = np.sort(floats(2, 12, 2, 2, low=-0.3, high=1.3), axis=2).reshape(2, 12, 4)

test_drawing = table(
    *(Row("DrawBoundingBoxes", floats(2, 19, 14, channels), OUTLINES) for channels in (1, 3, 4)),
    *(Row("DrawBoundingBoxesV2", floats(2, 19, 14, channels), OUTLINES, floats(3, 4)) for channels in (1, 3)),
    Row("DrawBoundingBoxes", floats(2, 50, 90, 3), OUTLINES),
    rejected("DrawBoundingBoxes", floats(2, 9, 9, 2), OUTLINES),
)
