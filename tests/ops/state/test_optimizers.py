import numpy as np
import pytest
from support.differential import floats, integers
from support.native import native_params
from support.twins import after, raw, read, tf1, twins

from tensorkiln import ops
from tensorkiln.backends.cpu.passes import cpu_pipeline
from tensorkiln.codegen.planning import plan
from tensorkiln.codegen.schedule import Launch, Space, buffers_of, walk
from tensorkiln.codegen.stopping import stopping_points
from tensorkiln.hlo.sizes import identical
from tensorkiln.support import target

NAMES = sorted(name for name, op in ops.all_ops().items() if op.modules[0] == "state.optimizers")
SCALARS = {"lr_power": -0.4, "beta1_power": 0.5, "beta2_power": 0.7, "epsilon": 0.01, "l1": 0.3, "global_step": 3}


def step(both, name, dtype="float32", **given):
    """An update of fresh variables, and their values after it."""
    arguments, variables = {}, []
    for seed, argument in enumerate(ops.lookup(name).inputs):
        if argument.is_ref or argument.type == "resource":
            # Accumulators must be positive, and `ms` above the square of `mg`.
            low = 0.1 if argument.name == "mg" else 1
            start = floats(3, 4, dtype=dtype, low=-2 if argument.name in ("var", "m", "linear") else low, seed=seed)
            variables.append(both.variable(start / 4 if argument.name == "mg" else start, reference=argument.is_ref))
            arguments[argument.name] = variables[-1]
        elif argument.name in ("grad", "delta"):
            arguments[argument.name] = floats(3, 4, dtype=dtype, seed=seed)
        elif argument.name == "indices":
            arguments["indices"] = tf1.placeholder_with_default([2, 0, 2], None)
        else:
            value = given.pop(argument.name, SCALARS.get(argument.name, 0.9 - seed / 16))
            value = np.array(value, dtype if argument.type == "T" else argument.type)
            arguments[argument.name] = tf1.placeholder_with_default(value, None)
    update = getattr(raw, name)(**arguments | given, name="update")
    return [read(variable, dtype, update) for variable in variables]


@pytest.mark.parametrize("name", native_params(NAMES))
def test_two_steps_with_each_option(name):
    options = {option: not default for option, default in ops.lookup(name).defaults.items() if option != "use_locking"}
    with twins() as both:
        for attributes in [{}, options] if options else [{}]:
            values = step(both, name, **attributes)
            both.agree(values)
            both.agree(values)


@pytest.mark.parametrize("name", ["ResourceApplyFtrl", "ResourceSparseApplyFtrlV2"])
def test_ftrl_with_the_default_power(name):
    with twins() as both:
        both.agree(step(both, name, lr_power=-0.5))


@pytest.mark.parametrize("name", ["ProximalGradientDescent", "ProximalAdagrad", "AdagradDA", "FtrlV2"])
def test_without_l1(name):
    with twins() as both:
        both.agree(step(both, f"ResourceApply{name}", "float64", l1=0))


def sparse_step(both, width=(3,), rows=50, unique=False):
    """A step of momentum on fed rows, which looks them up first. Gives the feeds, the variables and the update."""
    variables = [both.variable(floats(rows, *width, seed=seed)) for seed in range(2)]
    fed = ids, grad = tf1.placeholder("int64", [None]), tf1.placeholder("float32", [None, *width])
    if unique:
        ids, places = tf1.unique(ids)
        grad = tf1.unsorted_segment_sum(grad, places, tf1.size(ids))
    grad += raw.GatherV2(params=read(variables[0], "float32"), indices=ids % rows, axis=0)
    update = raw.ResourceSparseApplyMomentum(
        var=variables[0], accum=variables[1], lr=0.1, grad=grad, indices=ids, momentum=0.9, name="update"
    )
    return fed, variables, update


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize(("width", "unique"), [((), False), ((2, 9), False), ((3,), True)])
def test_repeated_rows_are_updated_in_turn(is_native, width, unique):
    with twins(native=is_native) as both:
        fed, variables, update = sparse_step(both, width, unique=unique)
        values = [read(variable, "float32", update) for variable in variables]
        for ids in [], [49], [0, 0], [7] * 9, [3, 1, 2], integers(300, low=0, high=50):
            both.agree(values, dict(zip(fed, [ids, floats(len(ids), *width)])))


@pytest.mark.parametrize("ids", [[1, 1, 50], [2, -1]])
def test_a_bad_index_leaves_the_variables_untouched(ids):
    with twins(native=True) as both:
        fed, variables, update = sparse_step(both)
        values = [read(variable, "float32") for variable in variables]
        before = both.ours(values)
        both.both_fail(update, dict(zip(fed, [ids, floats(len(ids), 3)])), at="update")
        np.testing.assert_equal(both.ours(values), before)


@pytest.mark.parametrize("unique", [False, True])
def test_a_sparse_update_copies_no_table_and_cannot_stop_half_way(unique):
    with twins() as both:
        fed, _, update = sparse_step(both, rows=5000, unique=unique)
        both.agree(update, dict(zip(fed, [[4, 2, 4], floats(3, 3)])))
    steps = plan(cpu_pipeline(target.host(), "philox").run(both.backend.computations[-1], (), lambda *_: None)).steps
    tables = {x for step in walk(steps) for x in buffers_of(step) if identical(x.nbytes, 5000 * 3 * 4)}
    assert [x.space for x in tables] == [Space.ARGUMENT] * 2
    first, last = (i for i, step in enumerate(steps) if isinstance(step, Launch) and step.outputs[0] in tables)
    assert all(isinstance(step, Launch) for step in steps[first:last])
    assert set(stopping_points(steps, lambda step: 1, 1)).isdisjoint(steps[first:last])


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
@pytest.mark.parametrize("name", ["ResourceApplyMomentum", "ResourceSparseApplyMomentum"])
def test_other_dtypes(name, dtype):
    with twins() as both:
        both.agree(step(both, name, dtype))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("SparseApplyAdagrad", {"indices": [0, 1, 3]}),
        ("ApplyAdam", {"lr": [0.1]}),
        ("ApplyAdam", {"grad": floats(4)}),
        ("ApplyProximalAdagrad", {"lr": 0}),
        ("ApplyProximalAdagrad", {"l2": -1}),
    ],
)
def test_bad_inputs(name, fault):
    with twins() as both:
        both.both_fail(step(both, f"Resource{name}", **fault), at="update")


def test_sparse_updates_of_rows_that_come_from_data_follow_each_other_in_one_program():
    with twins() as both:
        variable, ids = both.variable(floats(9, 2)), tf1.placeholder("int32", [None])
        steps = []
        for part in ids, ids // 2:
            with after(steps):
                rows = tf1.concat([tf1.unique(part).y, tf1.boolean_mask(part, part > 2)], 0)
                grad = tf1.gather(floats(9, 2), rows)
                rates = {"alpha": 0.5, "l1": 0.0, "l2": 0.0}
                steps.append(
                    raw.ResourceSparseApplyProximalGradientDescent(var=variable, grad=grad, indices=rows, **rates)
                )
        both.agree(read(variable, "float32", steps), {ids: [8, 1, 8, 3]})
