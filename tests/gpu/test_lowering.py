"""The GPU's lowering of products to contractions."""

import pytest
from support.backend_testing import traced
from support.gpu_testing import kernel_case
from support.hlo_testing import assert_arrays_match, random_arguments

from tensorkiln import hlo
from tensorkiln.backends.gpu.lowering import lower_for_gpu
from tensorkiln.hlo.contractions import product_in
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.printer import to_text


def test_a_convolution_keeps_its_dilated_image_and_its_reversed_filter_where_they_lie():
    def transposed(x, w):
        return hlo.convolution(x, hlo.reverse(w, [0]), padding=[(2, 1)], input_dilation=[2], groups=2)

    before = traced(transposed, "s32[1,5,4]", "s32[3,2,6]")
    text = to_text(lower_for_gpu(before))
    (contraction,) = (after := parse(text)).results
    assert contraction.operands == after.parameters, text
    assert contraction.input_dilation == (2,)
    assert contraction.right[:3] == ((2, 3, 2, 3), (3, -12, 6, 1), 24)
    arguments = random_arguments(before)
    assert_arrays_match(hlo.evaluate(after, arguments), hlo.evaluate(before, arguments))


@pytest.mark.parametrize("name", ["transposed product", "filter gradient", "depthwise"])
def test_a_product_reads_its_operands_without_a_copy(name):
    lowered = lower_for_gpu(kernel_case(name)[0])
    assert product_in(lowered).operands == lowered.parameters[:2]
