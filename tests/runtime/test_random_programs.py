"""Random nested programs with state give TensorFlow's answers on every engine, in both forms of control flow.

TENSORKILN_TEST_SEEDS sets how many programs there are of each kind.
"""

import os
import random

import numpy as np
import pytest
from support.engine_testing import ALL, UNCOMPILED, Engines
from support.twins import after, counted, handle, raw, read, tf, tf1, twins

SEEDS = range(int(os.environ.get("TENSORKILN_TEST_SEEDS", "4")))
FORMS = pytest.mark.parametrize("functional", [False, True], ids=["switch_merge", "functional"])


class Program:
    """Builds statements over an integer `n`, which alone steers, and a vector `x`. Effects are chained through `n`."""

    def __init__(self, seed, leaves):
        self.choose, self.leaves = random.Random(seed), leaves
        self.start, self.input = tf1.placeholder(tf.int32, []), tf1.placeholder(tf.float64, [3])
        self.variables = [handle(tf.int32, []), handle(tf.float64, [3])]
        values = [tf.constant(1), tf.constant([0.5, -1, 2], tf.float64)]
        self.initializer = tf.group([raw.AssignVariableOp(resource=v, value=x) for v, x in zip(self.variables, values)])
        self.shared_predicate = self.start % 2 < 1

    def plan(self, depth):
        """A block as a function, whose choices are made now: TensorFlow may trace it more than once."""
        nested = [self.branch, self.branch, self.loop, self.loop, self.scan, self.call] if depth else []
        statements = []
        for _ in range(self.choose.randint(1, 3)):
            k = self.choose.randint(2, 5)
            if nested and self.choose.random() < 0.5:
                statements.append((self.choose.choice(nested), (k, self.plan(depth - 1), self.plan(depth - 1))))
            else:
                statements.append((getattr(self, self.choose.choice(self.leaves)), (k,)))

        def block(n, x):
            for statement, settings in statements:
                n, x = statement(n, x, *settings)
            return n, x

        return block

    def branch(self, n, x, k, then, otherwise):
        predicate = self.shared_predicate if k == 2 else n % k < 2
        return tf.cond(predicate, lambda: then(n, x), lambda: (n, x) if k == 3 else otherwise(n, x))

    def loop(self, n, x, k, body, _):
        return counted(n % k, lambda i, n, x: body(n + i, x), [n, x], parallel_iterations=k - 1)

    def scan(self, n, x, k, body, _):
        ns, xs = tf.scan(lambda state, row: body(state[0], state[1] + row), tf.stack([x, -x]), (n, x))
        return ns[1], xs[0] - xs[1] / k

    def call(self, n, x, k, body, _):
        return (tf.function(body, autograph=False) if tf1.control_flow_v2_enabled() else body)(n, x)

    def mix(self, n, x, k):
        return (n * k + 3) % 101, x

    def bend(self, n, x, k):
        return n, tf.sin(x * self.input + k)

    def count(self, n, x, k):
        total = read(self.variables[0], tf.int32, raw.AssignAddVariableOp(resource=self.variables[0], value=n + k))
        return total % 101, x

    def exchange(self, n, x, k):
        old = read(self.variables[1], tf.float64, tf.identity(n))
        with after(old):
            write = raw.AssignVariableOp(resource=self.variables[1], value=x / k)
        with after(write):
            return tf.identity(n), old + x

    def draw(self, n, x, k):
        with after(tf.identity(n)):
            step = raw.RandomUniformInt(shape=tf.zeros([0], tf.int32), minval=0, maxval=9, seed=k, seed2=1)
        return n + step, x

    def spell(self, n, x, k):
        digits = tf.strings.regex_replace(tf.as_string(n), r"\d$", rf"\0{k}")
        return tf.strings.to_number(digits, tf.int32) % 101, x

    def select(self, n, x, k):
        return n, x + tf.reduce_sum(tf.boolean_mask(x, tf.range(3) < n % k))


def check(seed, functional, leaves, engines):
    with twins(functional=functional):
        program = Program(seed, leaves)
        results = program.plan(3)(program.start, program.input)
        state = [read(variable, x.dtype) for variable, x in zip(program.variables, results)]
        all_engines = Engines(engines)
        all_engines.agree(program.initializer)
        for start in program.choose.sample(range(100), 3):
            all_engines.agree(results, {program.start: start, program.input: np.cos([start, 1, 2])}, 1e-9)
        all_engines.agree(state, tolerance=1e-9)


@FORMS
@pytest.mark.parametrize("seed", SEEDS)
def test_programs_with_state(seed, functional):
    # TensorFlow keeps the state of an RNG in a function only as long as it happens to cache the kernel.
    check(seed, functional, ["mix", "bend", "count", "exchange", *([] if functional else ["draw"])], ALL)


@FORMS
@pytest.mark.parametrize("seed", SEEDS)
def test_programs_with_host_ops(seed, functional):
    check(seed + 1000, functional, ["mix", "bend", "count", "exchange", "spell", "select"], UNCOMPILED)


@FORMS
@pytest.mark.parametrize("seed", SEEDS)
def test_gradients(seed, functional):
    with twins(functional=functional):
        program = Program(seed + 2000, ["mix", "bend"])
        n, x = program.plan(2)(program.start, program.input)
        results = [n, x, tf.gradients(x * x, program.input)]
        engines = Engines(UNCOMPILED)
        for start in program.choose.sample(range(100), 2):
            engines.agree(results, {program.start: start, program.input: np.cos([start, 1, 2])}, 1e-9)
