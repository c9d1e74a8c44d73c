"""Which kernels hand their results to which."""

from __future__ import annotations

from tensorkiln.hlo import Computation, Instruction, TensorType, Value
from tensorkiln.hlo.contractions import Algorithm, Contraction, Product, product_in
from tensorkiln.hlo.ir import Reshape
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.structure import Fusion

BY_ROWS = (Algorithm.TILED, Algorithm.NARROW)


def product_of(x: Value | None) -> Product | None:
    """Finds the product in `x`, if that is a fusion with one result."""
    return product_in(x.body) if isinstance(x, Fusion) and isinstance(x.type, TensorType) else None


def contraction_of(x: Value | None, *algorithms: Algorithm) -> Contraction | None:
    found = product_of(x)
    return found if isinstance(found, Contraction) and found.algorithm in algorithms else None


def only_user(x: Value, computation: Computation) -> Instruction | None:
    """What reads `x`, under any reshapes, if that is all the use it has."""
    users = computation.users[x]
    if x in computation.results or len(users) != 1:
        return None
    (user,) = users
    if user.operands.count(x) > 1:
        return None
    return only_user(user, computation) if isinstance(user, Reshape) else user


def feeds(x: Value, fusion: Instruction, computation: Computation) -> bool:
    """Whether `x`, as it lies in memory, is the left side of the fusion's product and nothing else."""
    it = product_of(fusion)
    if not (isinstance(fusion, Fusion) and isinstance(it, Contraction) and only_user(x, computation) is fusion):
        return False
    parameter = fusion.body.parameters[operands_of(fusion).index(x)]
    is_whole = it.left.is_dense and it.left.size == x.size
    return is_whole and only_user(parameter, fusion.body) is it and it.operands[0] is parameter


def operands_of(x: Instruction) -> list[Value]:
    return [without_reshapes(operand) for operand in x.operands]
