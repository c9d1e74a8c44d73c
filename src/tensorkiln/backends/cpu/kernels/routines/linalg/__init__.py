"""Dense linear algebra by LAPACK's algorithms, with most of the work in one register-tiled product.

A kernel copies each matrix into padded rows (`matrices.py`) and calls subroutines, which all shapes share. The threads
take a matrix each, or share the products of a lone one. No sum's order depends on how the work is split.
"""

from tensorkiln.backends.cpu.kernels.routines.linalg import cholesky, eigh, lu, qr, svd, triangular
