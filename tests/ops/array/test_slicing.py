import numpy as np
from support.differential import Row, floats, lower, rejected, table, values

from tensorkiln import hlo, ops
from tensorkiln.dtypes import F32, I32, I64, STRING
from tensorkiln.graph.nodes import Node

X = floats(4, 5, 6)
INDEXES = [
    np.s_[1:3,],
    np.s_[::-1, 1, ::2],
    np.s_[-1, ..., None, 4:0:-3],
    np.s_[..., -2],
    np.s_[None, :, None, 1:100, -100:2],
    np.s_[3:1, :, 5::-4],
    np.s_[2, -5, 0],
    np.s_[:, :, :, ...],
    np.s_[:-100:-1, 7::2],
    (),
]


def encoded(index):
    """The bounds and masks of a Python index expression."""
    parts = [
        item if isinstance(item, slice) else slice(item, item + 1) if isinstance(item, int) else slice(0, 0)
        for item in index
    ]

    def mask(holds):
        return sum(1 << position for position, item in enumerate(index) if holds(item))

    bounds = [
        [part.start or 0 for part in parts],
        [part.stop or 0 for part in parts],
        [part.step or 1 for part in parts],
    ]
    return bounds, {
        "begin_mask": mask(lambda item: isinstance(item, slice) and item.start is None),
        "end_mask": mask(lambda item: isinstance(item, slice) and item.stop is None),
        "ellipsis_mask": mask(lambda item: item is ...),
        "new_axis_mask": mask(lambda item: item is None),
        "shrink_axis_mask": mask(lambda item: isinstance(item, int)),
    }


def strided_rows(index, literals):
    bounds, masks = encoded(index)
    part = floats(*X[index].shape, seed=1)
    yield Row("StridedSlice", X, *bounds, **masks, _literals=literals)
    yield Row("StridedSliceGrad", list(X.shape), *bounds, part, **masks, _literals=literals)
    yield Row("TensorStridedSliceUpdate", X, *bounds, part, **masks, _literals=literals)


test_strided = table(
    *(row for index in INDEXES for literals in ([], [1, 2]) for row in strided_rows(index, literals)),
    Row("StridedSlice", values(3, dtype=STRING), [2], [0], [-1], Index=I64),
    Row("StridedSlice", 1.0, [0], [0], [1], new_axis_mask=1),
    Row("StridedSlice", X, [2], [0], [1], shrink_axis_mask=1, begin_mask=1),
    Row("StridedSlice", floats(0, 2), [0], [0], [-1], begin_mask=1, end_mask=1),
    *(Row("TensorStridedSliceUpdate", X, [0], [4], [2], floats(*shape)) for shape in ((), (5, 1), (1, 2, 5, 6))),
    rejected("TensorStridedSliceUpdate", X, [0], [4], [2], floats(3)),
    *(
        rejected("StridedSlice", X, [index], [index + 1], [1], shrink_axis_mask=1, _literals=literals)
        for index in (4, -5)
        for literals in ([], [1])
    ),
    rejected("StridedSlice", X, [0], [1], [0]),
    rejected("StridedSlice", X, [0], [1], [-1], shrink_axis_mask=1),
    rejected("StridedSlice", X, [0] * 4, [1] * 4, [1] * 4),
    rejected("StridedSlice", X, [0, 0], [1, 1], [1, 1], ellipsis_mask=3),
    rejected("StridedSlice", X, [0, 0], [1], [1]),
    *(rejected("StridedSliceGrad", [4], [0], [2], [1], floats(size)) for size in (3, 5)),
)


def test_a_gradient_takes_its_bounds_at_run_time():
    """The gradient of a loop pops them from a list."""
    attrs = {**ops.lookup("StridedSliceGrad").defaults, "T": F32, "Index": I32}
    size, begin, end, step = (np.array([n], I32) for n in (5, 0, 2, 1))
    computation, _ = lower(Node("grad", "StridedSliceGrad", attrs=attrs), [size, begin, end, step, floats(2)])
    (result,) = hlo.evaluate(computation, [begin + 3, end + 7, np.array([1, 2], F32)])
    assert result.tolist() == [0, 0, 0, 1, 2]


test_slice = table(
    *(
        make("Slice", X, begin, size, _literals=literals)
        for make, begin, size in (
            (Row, [1, 0, 2], [2, 5, 3]),
            (Row, [1, 5, 2], [-1, -1, 1]),
            (Row, [4, 0, 0], [0, 1, 1]),
            (rejected, [3, 0, 0], [2, 1, 1]),
            (rejected, [-1, 0, 0], [1, 1, 1]),
            (rejected, [5, 0, 0], [-1, 1, 1]),
            (rejected, [0, 0, 0], [-2, 1, 1]),
            (rejected, [0, 0], [1, 1]),
        )
        for literals in ([], [1])
    ),
    Row("Slice", 1.0, [], []),
)
