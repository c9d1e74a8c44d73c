from support.differential import Row, floats, rejected, table
from support.native import native
from support.twins import after, raw, tf, tf1, twins

X = floats(2, 3)
IDENTITIES = ["Identity", "Snapshot", "StopGradient", "PreventGradient", "DebugGradientIdentity", "GuaranteeConst"]

test_identities = table(
    *(Row(op, X) for op in [*IDENTITIES, "DeepCopy"]),
    *(Row(op, X, like=Row("Identity", X)) for op in ("XlaSharding", "XlaClusterOutput")),
    Row("IdentityN", [X, [1, 2]]),
    Row("PlaceholderWithDefault", X, shape=(2, 3)),
    Row("LoopCond", True),
)

test_conditions = table(
    *(Row("ToBool", x) for x in (0.5, 0, [0.0])),
    Row("Assert", True, [X]),
    rejected("Assert", False, [X]),
    Row("DeviceIndex", device_names=["GPU", "CPU"]),
)


@native("Const", "HostConst", "NoOp")
def test_constants():
    with twins() as both:
        x, constant = tf1.placeholder("float32"), tf.constant(X).op
        on_host = constant.graph.create_op("HostConst", [], [tf.float32], attrs=dict(constant.node_def.attr))
        with after(raw.NoOp()):
            both.agree([x + constant.outputs[0], x * on_host.outputs[0]], {x: floats(3)})
