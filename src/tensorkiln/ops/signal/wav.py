"""Sound to and from 16-bit PCM WAV."""

from __future__ import annotations

import io
import wave

import numpy as np

from tensorkiln.dtypes import F32, I16, I32, Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.ops.host_arrays import scalar, string
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape, Unknown, a_scalar
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_FULL_SCALE = 2**15
_LIKELY_SAMPLES = 16_000


@host_op(
    "DecodeWav",
    inputs=["contents: string"],
    outputs=["audio: float32", "sample_rate: int32"],
    attrs={"desired_channels": -1, "desired_samples": -1},
)
def decode_wav(contents: Array, *, desired_channels: int, desired_samples: int) -> tuple[Array, Array]:
    require(min(desired_channels, desired_samples) >= -1, "desired_channels and desired_samples must be -1 or more")
    try:
        with wave.open(io.BytesIO(scalar("contents", contents))) as file:
            channels, width, rate, samples, *_ = file.getparams()
            frames = file.readframes(samples)
    except (wave.Error, EOFError, RuntimeError) as error:
        raise InvalidArgumentError(f"the contents are not a PCM WAV file: {error!r}") from None
    require(width == I16.itemsize, f"the samples have {8 * width} bits, but must have 16")
    require(len(frames) == samples * channels * width, f"the file ends before its {samples} samples do")
    stored = np.frombuffer(frames, I16).reshape(samples, channels)
    columns = channels if desired_channels == -1 else desired_channels
    audio = memory.zeros((samples if desired_samples == -1 else desired_samples, columns), F32)
    stored = stored[: len(audio)]
    audio[:samples, :channels], audio[:samples, channels:] = stored[:, :columns], stored[:, -1:]
    audio /= _FULL_SCALE
    return audio, np.array(rate).astype(I32)


@host_op("EncodeWav", inputs=["audio: float32", "sample_rate: int32"], outputs=["contents: string"])
def encode_wav(audio: Array, sample_rate: Array) -> Array:
    require_rank("audio", audio, 2)
    rate, channels = scalar("sample_rate", sample_rate), audio.shape[1]
    require(0 < channels < 2**15 and 0 < rate * channels < 2**31, f"WAV cannot hold {channels} channels at {rate} Hz")
    # Twice the size, cut to a whole number, tells exactly whether a sample rounds away from zero.
    scaled = audio.clip(-1, 1 - 1 / _FULL_SCALE)
    scaled[np.isnan(scaled)] = 0
    scaled *= 2 * _FULL_SCALE
    halves = scaled.astype(I32)
    halves += halves > 0
    halves >>= 1
    samples = halves.astype(I16)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, I16.itemsize, rate, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())
    return string(buffer.getvalue())


@host_op.shapes("DecodeWav")
def audio_shapes(contents: Value, *, desired_channels: int, desired_samples: int) -> tuple[ResultShape, ResultShape]:
    samples = Unknown(_LIKELY_SAMPLES) if desired_samples < 0 else desired_samples
    return (samples, Unknown(1) if desired_channels < 0 else desired_channels), ()


host_op.shapes("EncodeWav")(a_scalar)
