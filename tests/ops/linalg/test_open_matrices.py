import numpy as np
import pytest
from support.differential import floats, tensorflow
from support.one_program import assert_one_program

from tensorkiln.dtypes import C128, F64

tf = tensorflow()

FUNCTIONS = {
    "cholesky_solve": lambda a: tf.linalg.cholesky_solve(tf.linalg.cholesky(a), a * a),
    "inv": tf.linalg.inv,
    "qr": lambda a: list(tf.linalg.qr(a)),
    "eigh": lambda a: list(tf.linalg.eigh(a)),
    "svd": lambda a: tf.linalg.svd(a, compute_uv=False),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, F64) for name in FUNCTIONS), ("cholesky_solve", C128)], ids=str)
def test_any_number_of_matrices_of_any_size(name, dtype):
    sizes = [(2, 5), (1, 1), (2, 0), (0, 4), (4, 3), (1, 64), (1, 131)]
    roots = [floats(count, size, size, dtype=dtype) for count, size in sizes]
    assert_one_program(FUNCTIONS[name], *(x @ x.mT.conj() + np.eye(x.shape[1]) for x in roots), tolerance=1e-8)
