"""What the builder refuses, and how it says so."""

import re

import pytest

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, C64, F32, F64, I32, U32, U64
from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.hlo import TensorType


def tensor(*shape, dtype=F32):
    return hlo.parameter(TensorType(dtype, shape))


def index(*shape):
    return tensor(*shape, dtype=I32)


MISFITS = {
    "incompatible shapes: [2, 3] and [4]": lambda: tensor(2, 3) + tensor(4),
    "one type, not [f32[2], s32[2]]": lambda: tensor(2) * index(2),
    "exp is not defined for s32[]": lambda: hlo.exp(index()),
    "cannot compare c64[] by lt": lambda: tensor(dtype=C64) < 1,
    "real is not defined for f32[]": lambda: hlo.real(tensor()),
    "cannot select between f32[2] and f32[2] by s32[2]": lambda: hlo.select(index(2), tensor(2), 0),
    "cannot reinterpret f32[] as float64": lambda: hlo.bitcast(tensor(), F64),
    "cannot broadcast shape [2, 3] to [3]": lambda: hlo.broadcast_to(tensor(2, 3), [3]),
    "axes [1, 0] must be distinct, increasing": lambda: hlo.broadcast(tensor(2, 2), [2, 2, 2], [1, 0]),
    "the shape [-2, -3] has a negative size": lambda: hlo.reshape(tensor(2, 3), [-2, -3]),
    "[0, 0] does not permute": lambda: hlo.transpose(tensor(2, 2), [0, 0]),
    "cannot slice shape [3] from [1] to [4]": lambda: hlo.slice(tensor(3), [1], [4]),
    "cannot join f32[2,3] and f32[2,4] along axis 0": lambda: hlo.concatenate([tensor(2, 3), tensor(2, 4)], 0),
    "cannot pad shape [2] by [-3]": lambda: hlo.pad(tensor(2), 0, [-3], [0]),
    "shape [4] with 1 offsets does not fit shape [3]": lambda: hlo.dynamic_slice(tensor(3), [0], [4]),
    "indices must be integers": lambda: hlo.gather(tensor(3), [tensor(2)]),
    "the updates must be f32[5,2]": lambda: hlo.scatter(tensor(3, 2), [index(5)], tensor(5)),
    "cannot multiply f32[2,3] by f32[2,3]": lambda: hlo.dot(tensor(2, 3), tensor(2, 3)),
    "filter f32[1,2,4] in 1 groups": lambda: hlo.convolution(tensor(1, 5, 3), tensor(1, 2, 4)),
    "strides [0]": lambda: hlo.reduce_window([tensor(4)], [0], hlo.add, [2], [0]),
    "below the rank 1": lambda: hlo.reduce_sum(tensor(4), [1]),
    "must return [f32[]], but returns [pred[]]": lambda: hlo.scan(tensor(4), 0, hlo.equal),
    "must return [pred[]], but returns [f32[]]": lambda: hlo.sort([tensor(4)], hlo.add),
    "cannot take the top 5 of f32[4]": lambda: hlo.top_k(tensor(4), 5),
    "u64[2] or u64[3], not u64[4]": lambda: hlo.rng_bit_generator(tensor(4, dtype=U64), "philox", U32, []),
    "algorithm 'dice'": lambda: hlo.rng_bit_generator(tensor(2, dtype=U64), "dice", U32, []),
    "must return [f32[2]], but returns [f32[]]": lambda: hlo.while_loop(
        lambda x: tensor(dtype=BOOL), hlo.reduce_sum, [tensor(2)]
    ),
    "the branch must return [f32[]], but returns [s32[]]": lambda: hlo.cond(tensor(dtype=BOOL), tensor, index),
    "a boolean scalar, not pred[2]": lambda: hlo.check(tensor(2) > 0, "no"),
    "cannot store f32[2] in ref<f32[]>": lambda: hlo.store(hlo.new_ref(tensor()), tensor(2)),
    "cannot put f32[] in list<f32[2]>": lambda: hlo.list_set(hlo.list_from_tensor(tensor(3, 2)), 0, tensor()),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_refused_with_the_values_at_fault(message):
    with hlo.scope(), pytest.raises(InvalidArgumentError, match=re.escape(message)):
        MISFITS[message]()


def test_a_reducer_cannot_use_outer_values():
    outer = tensor()
    with pytest.raises(UnimplementedError, match="nothing but its arguments"):
        hlo.reduce([tensor(3)], [0], [0], lambda a, b: a + b * outer)


def test_scalars_take_the_other_operand_s_type_and_shape():
    assert (2 - tensor(2, 1, dtype=F64) * tensor(3, dtype=F64)).type == TensorType(F64, (2, 3))
