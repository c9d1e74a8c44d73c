import unicodedata

import numpy as np
from support.differential import Row, table

# Later versions of Unicode add characters, and RE2's need not be TensorFlow's.
ASSIGNED = [x for x in range(0x20100) if unicodedata.category(chr(x)) != "Cn" and not 0x4F00 < x < 0xF800]
OLD = np.array(
    [x for x in ASSIGNED if unicodedata.ucd_3_2_0.category(chr(x)) != "Cn" or 0x10000 <= x < 0x11EFF], np.int32
)

test_scripts = table(
    Row("UnicodeScript", OLD),
    Row("UnicodeScript", np.array([[-1, 0x110000, -(2**31)], [0xD800, 0x10FFFF, 0xE0001]], np.int32)),
)
