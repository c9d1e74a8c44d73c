import itertools

from support.differential import Row, floats, rejected, table, values

from tensorkiln.dtypes import BF16, C64, F16, F32, F64, I8, I32, I64, U8

FLAGS = list(itertools.product([False, True], repeat=2))

test_matmul = table(
    *(Row("MatMul", floats(4, 4), floats(4, 4, seed=1), transpose_a=a, transpose_b=b) for a, b in FLAGS),
    *(Row("MatMul", values(2, 9, dtype=dtype), values(9, 3, dtype=dtype)) for dtype in (F16, BF16, F64, I32, I64, C64)),
    Row("MatMul", floats(2, 0), floats(0, 3)),
    Row("MatMul", floats(0, 2), floats(2, 3)),
    rejected("MatMul", floats(2, 3), floats(2, 3)),
    rejected("MatMul", floats(3), floats(3, 1)),
    Row("SparseMatMul", floats(3, 2, dtype=BF16), floats(3, 4), transpose_a=True, a_is_sparse=True),
    *(
        Row("BatchMatMul", floats(2, 3, 3, dtype=C64), floats(2, 3, 3, dtype=C64, seed=1), adj_x=x, adj_y=y)
        for x, y in FLAGS
    ),
    rejected("BatchMatMul", floats(1, 2, 2), floats(3, 2, 2)),
    *(
        Row("BatchMatMulV2", floats(*left, 3, 4), floats(*right, 4, 2))
        for left, right in (((), ()), ((2, 5), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (1, 1)), ((0,), (1,)))
    ),
    rejected("BatchMatMulV2", floats(2, 1, 1), floats(3, 1, 1)),
    Row("BatchMatMulV3", values(2, 3, 40, dtype=I8), values(40, 2, dtype=U8), Tout=I32),
)


def einsum(equation, *shapes, make=Row, dtype=F32):
    return make("Einsum", [values(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)], equation=equation)


test_einsum = table(
    einsum("ij,jk->ik", (2, 3), (3, 4)),
    einsum("ij,kj->ki", (2, 3), (4, 3), dtype=I32),
    einsum("abc,cde->abde", (2, 3, 4), (4, 2, 5), dtype=F16),
    einsum("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5)),
    einsum("i,j->ji", (2,), (3,), dtype=C64),
    einsum("i,i->", (3,), (3,)),
    einsum("ab,ab->ab", (2, 3), (2, 3)),
    einsum(",->", (), ()),
    einsum("abx,bcy->ca", (2, 3, 4), (3, 5, 2)),
    einsum("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
    einsum("i...,...->...i", (2, 1), (1,)),
    einsum("...i,i->...", (2, 3, 4), (4,)),
    einsum("ij,jk->ik", (2, 0), (0, 3)),
    einsum("ijk->kji", (2, 3, 4)),
    einsum("ij->", (2, 3)),
    einsum("iji->ij", (3, 2, 3)),
    einsum("ii->", (3, 3)),
    einsum("i->ii", (3,)),
    einsum("iij,jk->kik", (2, 2, 3), (3, 4)),
    einsum("ij,jk->ik", (2, 3), (4, 2), make=rejected),
    einsum("ij,jk->ik", (2, 1), (4, 2), make=rejected),
    einsum("ijk->i", (2, 3), make=rejected),
    einsum("...i->i", (2, 3), make=rejected),
    einsum("ij", (2, 3), make=rejected),
)
