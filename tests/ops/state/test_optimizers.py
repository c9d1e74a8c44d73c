import numpy as np
import pytest
from support.differential import floats
from support.native import native_params
from support.twins import raw, read, tf1, twins

from tensorkiln import ops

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


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_other_dtypes(dtype):
    with twins() as both:
        both.agree(step(both, "ResourceApplyMomentum", dtype))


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
