from support.engine_testing import request
from support.graph_comparison import scalar_function
from support.twins import raw, tf, tf1, twins

from tensorkiln import dtypes
from tensorkiln.bridge.shape_inference import infer_shapes


def test_a_reducer_that_cannot_be_lowered_leaves_only_its_result_unknown():
    from tensorflow.compiler.tf2xla.python import xla

    with twins():
        x = tf1.placeholder(tf.float32, [2, 3])
        reducer = scalar_function(lambda a, b: raw.StringToNumber(string_tensor=tf.as_string(a + b)), x.dtype, x.dtype)
        total = xla.reduce(tf.negative(x, name="negated"), 0.0, [1], reducer)
        shapes = infer_shapes(request(total, x), [(dtypes.F32, (2, 3))])
    assert shapes[None, "negated"] == [(2, 3)]
    assert (None, total.op.name) not in shapes
