"""Which kernels hand their results to which."""

from __future__ import annotations

from tensorkiln.codegen.products import has_product, product_in
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType, Value
from tensorkiln.hlo.passes.patterns import without_reshapes

TILED = ("packed", "direct", "narrow")


def kind_of(x: Value) -> str | None:
    """The kind of product in `x`, if it is a fusion with a product and one result."""
    is_product = x.opcode is Opcode.FUSION and isinstance(x.type, TensorType) and has_product(x.body)
    return product_in(x.body).kind if is_product else None


def arithmetic_of(fusion: Instruction) -> Instruction:
    return product_in(fusion.body).body.results[0]


def only_user(x: Value, computation: Computation) -> Instruction | None:
    """What reads `x`, under any reshapes, if that is all the use it has."""
    users = computation.users[x]
    if x in computation.results or len(users) != 1:
        return None
    (user,) = users
    if user.operands.count(x) > 1:
        return None
    return only_user(user, computation) if user.opcode is Opcode.RESHAPE else user


def feeds(x: Value, fusion: Instruction, computation: Computation) -> bool:
    """Whether `x`, as it lies in memory, is the left side of the fusion's product and nothing else."""
    if only_user(x, computation) is not fusion:
        return False
    product, parameter = product_in(fusion.body), fusion.body.parameters[operands_of(fusion).index(x)]
    return (
        only_user(parameter, fusion.body) is product
        and without_reshapes(product.operands[0]) is parameter
        and without_reshapes(arithmetic_of(fusion).operands[0]) is product.body.parameters[0]
    )


def operands_of(x: Instruction) -> list[Value]:
    return [without_reshapes(operand) for operand in x.operands]
