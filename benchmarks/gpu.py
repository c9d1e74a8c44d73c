"""Checks a GPU's answers against the evaluator's, and times it beside JAX on the same card, or else CuPy.

    python benchmarks/gpu.py [--device cuda[:N]|opencl[:N]] [--peer jax|cupy|numpy|none] [--small] [WORKLOAD ...]

On both sides the inputs and the results lie on the device, products are in full f32, and a call is timed until the
device has finished. The exit status is 1 if an answer is wrong.
"""

import argparse
import itertools
import math
import operator
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from tensorkiln import errors, hlo
from tensorkiln.runtime.placement import open_device

TOLERANCE = 1e-4  # of a float result's largest value
SAME = [(1, 1), (1, 1)]


class Workload(NamedTuple):
    arguments: list
    ours: Callable  # of HLO values
    plain: Callable  # of NumPy's interface, and then the arguments
    jax: Callable | None = None  # of jax and the arguments, where XLA has a better way than `plain`
    peers_agree: bool = True


def normal(*shape, scale=1.0):
    return np.random.default_rng(math.prod(shape)).standard_normal(shape, np.float32) * np.float32(scale)


def matmul(shrink):
    size = 4096 // shrink
    return Workload([normal(size, size), normal(size, size).T.copy()], hlo.dot, lambda xp, a, b: a @ b)


def convolutional_network(shrink):
    """Six 3x3 layers with a bias and a ReLU each, and a mean over the pixels."""
    channels, strides = [3, *(width // min(shrink, 4) for width in (64, 64, 128, 128, 256, 256))], [2, 1] * 3
    weights = [(normal(3, 3, a, b, scale=(4.5 * a) ** -0.5), normal(b)) for a, b in itertools.pairwise(channels)]

    def network(convolve, maximum, x, *weights):
        for stride, kernel, bias in zip(strides, weights[::2], weights[1::2]):
            x = maximum(convolve(x, kernel, stride) + bias, 0)
        return x

    def ours(*arguments):
        y = network(lambda x, w, step: hlo.convolution(x, w, (step, step), SAME), hlo.maximum, *arguments)
        return hlo.reduce_sum(y, [1, 2]) / (y.shape[1] * y.shape[2])

    def plain(xp, *arguments):
        def convolve(x, kernel, step):
            side, padded = x.shape[1], xp.pad(x, [(0, 0), *SAME, (0, 0)])
            taps = [padded[:, i : i + side : step, j : j + side : step] for i in range(3) for j in range(3)]
            return xp.tensordot(xp.concatenate(taps, -1), kernel.reshape(-1, kernel.shape[-1]), 1)

        return network(convolve, xp.maximum, *arguments).mean((1, 2))

    def with_jax(jax, *arguments):
        def convolve(x, kernel, step):
            return jax.lax.conv_general_dilated(
                x, kernel, (step, step), SAME, dimension_numbers=("NHWC", "HWIO", "NHWC")
            )

        return network(convolve, jax.numpy.maximum, *arguments).mean((1, 2))

    side = 224 // min(shrink, 4)
    return Workload(
        [normal(32 // shrink, side, side, 3), *(x for pair in weights for x in pair)], ours, plain, with_jax
    )


def elementwise(shrink):
    def gated_gelu(xp, x, gate):
        return 0.5 * x * (1 + xp.tanh(0.7978846 * (x + 0.044715 * x * x * x))) / (1 + xp.exp(-gate))

    x = normal((1 << 25) // shrink**2)
    return Workload([x, x[::-1].copy()], lambda *xs: gated_gelu(hlo, *xs), gated_gelu)


def random_bits(shrink):
    count = (1 << 25) // shrink**2
    return Workload(
        [np.array([1, 2, 3], np.uint64)],
        lambda state: hlo.rng_bit_generator(state, "philox", np.dtype(np.uint32), [count])[1],
        lambda xp, state: xp.random.default_rng(0).integers(0, 1 << 32, count, np.uint32),
        lambda jax, state: jax.lax.rng_bit_generator(
            jax.numpy.resize(state, 4).astype(np.uint32), (count,), algorithm=jax.lax.RandomAlgorithm.RNG_PHILOX
        )[1],
        peers_agree=False,
    )


def sort(shrink):
    return Workload([normal((1 << 22) // shrink**2)], lambda x: hlo.sort([x], operator.lt), lambda xp, x: xp.sort(x))


def scatter(shrink):
    rows, count = 200_000 // shrink**2, 65_536 // shrink**2
    indices = np.random.default_rng(0).integers(0, rows, count, np.int32)

    def plain(xp, table, indices, updates):
        xp.add.at(table := table.copy(), indices, updates)
        return table

    return Workload(
        [normal(rows, 64), indices, normal(count, 64)],
        lambda table, indices, updates: hlo.scatter(table, [indices], updates, hlo.add),
        plain,
        lambda jax, table, indices, updates: table.at[indices].add(updates),
    )


def loop(shrink):
    """A small recurrence, whose length is an input."""

    def plain(xp, x, count):
        y = x
        for _ in range(int(count)):
            y = xp.tanh(y * 0.9 + x)
        return y

    return Workload(
        [normal(256), np.array(10_000 // shrink, np.int32)],
        lambda x, count: hlo.for_loop(count, lambda i, y: hlo.tanh(y * 0.9 + x), [x]),
        plain,
        lambda jax, x, count: jax.lax.fori_loop(0, count, lambda i, y: jax.numpy.tanh(y * 0.9 + x), x),
    )


WORKLOADS = {x.__name__: x for x in (matmul, convolutional_network, elementwise, random_bits, sort, scatter, loop)}


class Peer(NamedTuple):
    name: str
    prepare: Callable  # from a workload to a call that waits for its result
    fetch: Callable = np.asarray


def jax_peer(platform, number):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it would leave us little memory
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    device = jax.devices(platform)[number]

    def prepare(work):
        function = jax.jit(lambda *xs: work.jax(jax, *xs) if work.jax else work.plain(jax.numpy, *xs))
        arguments = jax.device_put(work.arguments, device)
        return lambda: function(*arguments).block_until_ready()

    return Peer(f"JAX {jax.__version__} on {device.device_kind}", prepare)


def cupy_peer(number):
    import cupy

    (device := cupy.cuda.Device(number)).use()

    def prepare(work):
        arguments = list(map(cupy.asarray, work.arguments))
        return lambda: (work.plain(cupy, *arguments), device.synchronize())[0]

    return Peer(f"CuPy {cupy.__version__}, which is not XLA", prepare, cupy.asnumpy)


def find_peer(choice, device):
    number = int(device.partition(":")[2] or 0)
    if choice == "jax":
        return jax_peer(None, number)
    if choice == "numpy":
        return Peer("NumPy, on the CPU", lambda work: lambda: work.plain(np, *work.arguments))
    if choice is None:
        with suppress(ImportError, RuntimeError):  # there is no JAX, or it has no GPU
            return jax_peer("gpu", number)
    return cupy_peer(number) if choice == "cupy" or (choice is None and device.startswith("cuda")) else None


def median_seconds(call, seconds):
    for _ in range(3):  # compiling, then capturing graphs
        call()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def agrees(found, expected):
    leeway = TOLERANCE * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=leeway)


def measure(work, backend, peer, seconds):
    """Whether the answers are right, our time, and the peer's."""
    computation = hlo.trace(work.ours, *(hlo.TensorType(x.dtype, x.shape) for x in work.arguments))
    (expected,) = hlo.evaluate(computation, work.arguments)
    run, held = backend.compile(computation, kept=[0]).bind([], []), list(map(backend.hold, work.arguments))
    ours = median_seconds(lambda: run(held, None), seconds)
    verdict = "right" if agrees(run(held, None)[0].read(), expected) else "WRONG"
    if peer is None:
        return verdict, ours, None
    call = peer.prepare(work)
    if work.peers_agree and not agrees(peer.fetch(call()), expected):
        verdict += ", but the peer's differ"
    return verdict, ours, median_seconds(call, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--peer", choices=["jax", "cupy", "numpy", "none"], help="by default, JAX on a GPU or CuPy")
    parser.add_argument("--small", action="store_true", help="sizes and times for a device that is emulated")
    options = parser.parse_args()
    if options.device == "cpu" or not set(options.workloads) <= set(WORKLOADS):
        parser.error(f"the device must be a GPU, and the workloads some of {', '.join(WORKLOADS)}")
    try:
        backend, _ = open_device(options.device, None)
    except errors.OpError as error:
        sys.exit(str(error))
    peer = find_peer(options.peer, options.device)
    print(f"tensorkiln on {backend.driver.description}, beside {peer.name if peer else 'no peer'}")
    print(f"{'workload':24}{'ours, ms':>12}{'peer, ms':>12}{'speed-up':>10}  answers")
    ratios, is_wrong = [], False
    for name in options.workloads or WORKLOADS:
        shrink, seconds = (16, 0) if options.small else (1, 1)
        verdict, ours, theirs = measure(WORKLOADS[name](shrink), backend, peer, seconds)
        is_wrong |= verdict.startswith("WRONG")
        ratios += [theirs / ours] if theirs else []
        beside = f"{theirs * 1e3:12.3f}{theirs / ours:10.2f}" if theirs else " " * 22
        print(f"{name:24}{ours * 1e3:12.3f}{beside}  {verdict}", flush=True)
    if ratios:
        print(f"{'geometric mean':48}{statistics.geometric_mean(ratios):10.2f}")
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main())
