from support.differential import floats, tensorflow
from support.one_program import assert_one_program

tf = tensorflow()

CLIPS = [floats(*shape) for shape in [(2, 300), (1, 48), (3, 1001), (1, 67)]]


def test_stft_of_any_length():
    assert_one_program(lambda x: tf.signal.stft(x, 48, 20), *CLIPS, floats(1, 47), floats(0, 99), tolerance=1e-4)


def test_inverse_stft_of_any_length():
    def build(x):
        return tf.signal.inverse_stft(tf.signal.stft(x, 48, 20, pad_end=True), 48, 20)

    assert_one_program(build, *CLIPS, tolerance=1e-4)


def test_cepstra_of_any_length():
    def build(x):
        power = tf.raw_ops.AudioSpectrogram(input=tf.transpose(x), window_size=60, stride=20, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=8000)

    assert_one_program(build, *CLIPS, tolerance=1e-4)
