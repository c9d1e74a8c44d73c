from support.engine_testing import request
from support.graph_comparison import scalar_function
from support.twins import raw, tf, tf1, twins

from tensorkiln import dtypes, hlo, ops
from tensorkiln.bridge.shape_inference import infer_shapes


def test_a_reducer_that_cannot_be_lowered_leaves_only_its_result_unknown():
    from tensorflow.compiler.tf2xla.python import xla

    with twins():
        x = tf1.placeholder(tf.float32, [2, 3])
        entry = {"input_indices": [[0]], "input_start": [0], "output_indices": [[0]]}
        reducer = scalar_function(
            lambda a, b: raw.SparseSliceGrad(backprop_val_grad=[a + b], **entry)[0], x.dtype, x.dtype
        )
        total = xla.reduce(tf.negative(x, name="negated"), 0.0, [1], reducer)
        shapes = infer_shapes(request(total, x), [(dtypes.F32, (2, 3))])
    assert shapes[None, "negated"] == [(2, 3)]
    assert (None, total.op.name) not in shapes


def shape_of(y, x):
    return infer_shapes(request(y, x), [(dtypes.F32, tuple(x.shape))])[None, y.op.name][0]


def test_a_size_is_known_only_if_it_is_the_same_in_every_call():
    with twins():
        x = tf1.placeholder(tf.float32, [None, None, 4])
        assert shape_of(tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 2, -1]), x) == (None, None, 2, 2)
        assert shape_of(x[:, :3], x) == (None, None, 4)
        assert shape_of(x + tf.ones([100, 4])[: tf.shape(x)[1]], x) == (None, None, 4)


def test_a_size_that_a_lowering_takes_as_an_int_is_not_reported(monkeypatch):
    monkeypatch.setattr(ops.definition("OnesLike"), "lower", lambda x: hlo.full((int(x.shape[0]),), 1, x.dtype))
    with twins():
        x = tf1.placeholder(tf.float32, [None])
        assert shape_of(-raw.OnesLike(x=x), x) == (None,)
