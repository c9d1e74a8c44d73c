import numpy as np
from support.differential import Row, floats, rejected, table

from tensorkiln.ops.signal.wav import encode_wav

WAV = encode_wav(floats(9, 2), np.array(8000))
test_wav = table(
    Row("EncodeWav", floats(9, 2), 44100),
    *(Row("DecodeWav", WAV, desired_channels=c, desired_samples=s) for c, s in ((-1, -1), (1, 4), (3, 12))),
    *(rejected("DecodeWav", WAV.item()[:size]) for size in (0, 20, 50)),
)
