"""The routine that shuffles."""

from __future__ import annotations

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I32, U32, Array
from tensorkiln.hlo.ir import Value
from tensorkiln.hlo.routines import PortableRoutine
from tensorkiln.hlo.types import TensorType, Type


class Shuffle(PortableRoutine):
    """(draws). Gives the s32 permutation of Fisher and Yates, for fewer than 2**31 places.

    Step i swaps place i with the one that lies `draws[i] % (size - i)` after it.
    """

    def infer(self) -> Type:
        self.need_operands((U32, shape := (self.operands[0].size,)))
        return TensorType(I32, shape)

    def evaluate(self, *operands: Array) -> Array:
        order = list(range(len(operands[0])))
        for step, draw in enumerate(operands[0].tolist()):
            target = step + draw % (len(order) - step)
            order[step], order[target] = order[target], order[step]
        return np.array(order, I32)

    def expansion(self, *operands: Value) -> list[Value]:
        """Takes all steps at once."""
        (draws,) = operands
        steps = hlo.iota(I32, draws.shape)
        targets = steps + hlo.convert(hlo.remainder(draws, hlo.convert(draws.size - steps, U32)), I32)

        # Step i finds in its place what the last earlier step to aim there had found in its own, and so on back.
        sources = hlo.scatter(steps, [hlo.select(targets > steps, targets, -1)], steps)

        def jump(_: Value, sources: Value) -> list[Value]:
            further = hlo.gather(sources, [sources])
            return [hlo.reduce_any(further < sources), further]

        _, found = hlo.while_loop(lambda has_moved, _: has_moved, jump, [hlo.constant(True), sources])

        # It takes what the previous step with the same target left there, or else the target's own row.
        targets, steps = hlo.sort([targets, steps], lambda left, right, *_: left < right)
        previous_targets, previous_steps = (hlo.pad(x, -1, [1], [-1]) for x in (targets, steps))
        taken = hlo.select(hlo.equal(previous_targets, targets), hlo.gather(found, [previous_steps]), targets)
        return [hlo.scatter(taken, [steps], taken)]
