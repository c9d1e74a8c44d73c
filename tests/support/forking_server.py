"""A process whose threads run, write, load and compile without pause, and which forks meanwhile.

python forking_server.py GRAPH ENGINE FORKS. It exits with 0 if every child could do all of that too.
"""

import faulthandler
import gc
import itertools
import os
import sys
import threading
import time
import warnings

import numpy as np

import tensorkiln
from tensorkiln.model import internals

SIZE = 100_000

path, engine, forks = sys.argv[1:]
model = tensorkiln.load(path, engine=engine, threads=2)
model.variables["total"] = np.zeros(SIZE)
sizes = itertools.count(1)


def write():
    model.run("add", {"x": np.ones(SIZE, np.float32)})


def read():
    total = model.variables["total"]
    assert (total == total[0]).all(), "the variable is half updated"
    assert np.ptp(model.run("read:0")) == 0


def call_briefly():
    """A compiled model serves this through a shortcut."""
    for _ in range(30):
        assert model.run("y:0", {"x": np.ones(1, np.float32)}) == -1


def load_and_compile():
    with tensorkiln.load(path, engine=engine) as fresh:
        assert (fresh.run("y:0", {"x": np.ones(next(sizes), np.float32)}) == -1).all()


def repeat(work):
    while not stopping.wait(0.001):
        work()


def child():
    faulthandler.dump_traceback_later(120, exit=True)
    before = model.variables["total"][0]
    for work in (read, write, call_briefly, load_and_compile, read):
        work()
    assert model.variables["total"][0] == before + 1 and gc.isenabled()


call_briefly()
assert bool(internals(model).shortcuts) == (engine == "compiled")
warnings.simplefilter("ignore", DeprecationWarning)
threading.excepthook = lambda failure: (sys.excepthook(*failure[:3]), os._exit(1))
stopping = threading.Event()
for work in (write, write, read, call_briefly, load_and_compile, load_and_compile):
    threading.Thread(target=repeat, args=[work]).start()
try:
    for number in range(int(forks)):
        time.sleep(0.013 * number)
        if (pid := os.fork()) == 0:
            child()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
finally:
    stopping.set()
