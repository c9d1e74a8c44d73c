from support.differential import Row, floats, rejected, table

from tensorkiln.dtypes import C64, C128, F32, F64

# Direct, one and two splits, a large prime factor, and primes for Bluestein's algorithm.
LENGTHS = [1, 2, 3, 8, 31, 60, 512, 1000, 17 * 19, 211, 2 * 223]
DOUBLE = {"Treal": F64, "Tcomplex": C128, "tolerance": 1e-11}
SINGLE = {"Treal": F32, "Tcomplex": C64, "tolerance": 1e-4}

test_complex = table(
    *(Row(op, floats(2, n, dtype=C128), Tcomplex=C128) for op in ("FFT", "IFFT") for n in LENGTHS),
    *(Row(op, floats(n, dtype=C64), tolerance=1e-4) for op in ("FFT", "IFFT") for n in (12, 512, 211)),
    *(Row(op, floats(2, 3, 40, 5, dtype=C64), tolerance=1e-4) for op in ("FFT2D", "IFFT2D", "FFT3D", "IFFT3D")),
    *(Row("FFT", floats(*shape, dtype=C64)) for shape in [(0,), (0, 4)]),
    rejected("FFT2D", floats(4, dtype=C64)),
)

test_real = table(
    *(Row("RFFT", floats(2, n, dtype=F64), [n], **DOUBLE) for n in LENGTHS),
    *(Row("IRFFT", floats(2, n // 2 + 1, dtype=C128), [n], **DOUBLE) for n in LENGTHS),
    *(
        Row(op + suffix, floats(2, 5, 6, 9, dtype=dtype), lengths, **SINGLE)
        for op, dtype in [("RFFT", F32), ("IRFFT", C64)]
        for suffix, lengths in [("", [6]), ("2D", [6, 9]), ("2D", [3, 8]), ("3D", [4, 5, 6]), ("3D", [5, 6, 7])]
    ),
    Row("RFFT", floats(0, 4), [4]),
    Row("RFFT", floats(2, 0), [0]),
    Row("IRFFT", floats(2, 0, dtype=C64), [0]),
    rejected("RFFT", floats(4), [5]),
    rejected("RFFT", floats(4), [-1]),
    rejected("RFFT2D", floats(4, 4), [4]),
    rejected("IRFFT", floats(4, dtype=C64), [8]),
)

POWER = floats(2, 3, 257, low=0, high=50)

test_audio = table(
    Row("AudioSpectrogram", floats(1000, 2), window_size=400, stride=160),
    Row("AudioSpectrogram", floats(50, 1), window_size=8, stride=11, magnitude_squared=True),
    Row("AudioSpectrogram", floats(5, 1), window_size=8, stride=1),
    Row("Mfcc", POWER, 16000),
    Row("Mfcc", POWER * 0, 8000),
    Row("Mfcc", POWER, 4000),
    Row("Mfcc", POWER[..., :33], 22050, lower_frequency_limit=300.0, filterbank_channel_count=20),
    rejected("AudioSpectrogram", floats(50), window_size=8, stride=1),
    rejected("AudioSpectrogram", floats(50, 1), window_size=1, stride=1),
    rejected("Mfcc", POWER, 0),
    rejected("Mfcc", POWER, 16000, dct_coefficient_count=41),
)
