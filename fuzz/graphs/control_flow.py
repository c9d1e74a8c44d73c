"""Steps that hold other steps: branches, loops and calls, and the lists that loops fill."""

from fuzz.graphs.builder import ALL, size_of, step, tf, tf1
from fuzz.recipes import MAX_DEPTH

_LISTED = ALL - {tf.uint32, tf.uint64}


def _carried(g, x):
    return [x, *(g.pick() for _ in range(g.int(0, 2)))]


def _finished(g, results, originals):
    *values, g.token = results
    *others, last = [tf.ensure_shape(y, x.shape) for y, x in zip(values, originals)][::-1]
    g.values += others
    return last


@step(weight=3)
def branch(g, x):
    if g.depth == MAX_DEPTH:
        return None
    carried, count = _carried(g, x), g.choice([2, 2, 3])
    index, branches = g.indices([], count + 1, tf.int32), [lambda: g.block(carried, g.token)] * count
    if g.is_functional and count > 2:
        return _finished(g, tf.switch_case(index, branches), carried)
    return _finished(g, tf1.cond(index > 0, *branches[:2]), carried)


@step(weight=3)
def loop(g, x):
    if g.depth == MAX_DEPTH:
        return None
    carried, trips = _carried(g, x), g.indices([], 4, tf.int32)

    def body(i, *state):
        return [i + 1, *map(tf.ensure_shape, g.block(state[:-1], state[-1]), [x.shape for x in state])]

    return _finished(g, tf1.while_loop(lambda i, *_: i < trips, body, [0, *carried, g.token])[1:], carried)


@step(weight=1)
def call(g, x):
    if g.depth == MAX_DEPTH or not g.is_functional:
        return None
    carried = _carried(g, x)
    return _finished(
        g, tf.function(g.block, autograph=False).get_concrete_function(carried, g.token)(carried, g.token), carried
    )


@step(range(1, 5), _LISTED)
def scan_rows(g, x):
    if g.depth == MAX_DEPTH or not 0 < size_of(x.shape[:1]) <= 40:
        return None
    count, grows = tf.shape(x)[0], g.chance(0.2)
    rows = tf.TensorArray(x.dtype, count, clear_after_read=False).unstack(x)
    # There may be no first row. TensorFlow does not miss it if nothing uses the state: see docs/compatibility.md.
    start = g.like(tf.pad(x, [[0, 1]] + [[0, 0]] * (x.shape.rank - 1))[0] if x.shape[0] is None else x[0])

    def body(i, written, state, token):
        row, state_now, token = g.block([rows.read(i), state], token)
        return i + 1, written.write(i, row), tf.ensure_shape(state_now, state.shape), token

    written = tf.TensorArray(x.dtype, 0 if grows else count, dynamic_size=grows, element_shape=x.shape[1:])
    _, written, state, g.token = tf1.while_loop(lambda i, *_: i < count, body, [0, written, start, g.token])
    g.values.append(state)
    return tf.ensure_shape(written.stack(), x.shape)


@step(range(1, 5), _LISTED, weight=1)
def rewrite_list(g, x):
    if not x.shape.num_elements():
        return None
    shape = tf.constant(x.shape[1:].as_list(), tf.int32)
    old = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=shape)
    at, other = (g.indices([], x.shape[0], tf.int32) for _ in range(2))
    new = tf.raw_ops.TensorListSetItem(input_handle=old, index=at, item=g.operand(x.shape[1:].as_list(), x.dtype))
    options = {"element_shape": shape, "element_dtype": x.dtype}
    item = tf.raw_ops.TensorListGetItem(input_handle=g.choice([old, new]), index=other, **options)
    g.values.append(tf.ensure_shape(item, x.shape[1:]))
    longer = tf.raw_ops.TensorListPushBack(input_handle=new, tensor=item)
    return tf.ensure_shape(tf.raw_ops.TensorListStack(input_handle=longer, **options), [x.shape[0] + 1, *x.shape[1:]])
