import pytest
import random_hlo


@pytest.mark.parametrize("seed", range(250))
def test_native_code_equals_the_evaluator(seed):
    random_hlo.check(seed)
