"""Finds what a module needs that there is no rule for, without lowering it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.stablehlo.module import Module, Operation, Region, Tuple, Type, Unsupported
from tensorkiln.stablehlo.registry import is_decomposed, rule_for

_Known = int | None  # the value of an integer scalar


def unsupported(module: Module, platform_index: int | None) -> list[str]:
    """Names the ops, custom calls and types. Those that only another platform would run are left out."""
    survey = _Survey(module, has_platforms=platform_index is not None)
    survey.visit(module.main, [platform_index], {})
    return sorted(survey.found)


class _Survey:
    def __init__(self, module: Module, *, has_platforms: bool) -> None:
        self.found: set[str] = set()
        self._module, self._has_platforms = module, has_platforms
        self._seen: set[Tuple] = set()

    def visit(self, region: Region, arguments: Sequence[_Known], known: dict[int, _Known]) -> list[_Known]:
        self._note_types(region.arguments.values())
        known.update(zip(region.arguments, arguments))
        for operation in region.operations:
            self._note_types(operation.results.values())
            if rule_for(operation) is None:
                self.found.add(operation.title)
            known.update(zip(operation.results, self._results(operation, known)))
        return [known.get(number) for number in region.returned]

    def _note_types(self, types: Iterable[Type]) -> None:
        for x in types:
            if isinstance(x, Unsupported):
                self.found.add(f"the type {x.name}")
            elif isinstance(x, Tuple) and x not in self._seen:
                self._seen.add(x)
                self._note_types(x.elements)

    def _results(self, operation: Operation, known: dict[int, _Known]) -> list[_Known]:
        """Follows the platform's index as far as the branches that it picks."""
        operands, regions = [known.get(number) for number in operation.operands], operation.regions
        match operation.name, operands, operation.attributes.get("value"):
            case "constant", _, np.ndarray(shape=()) as value if value.dtype in dtypes.INTEGERS:
                return [int(value)]
            case "convert", [int(index)], _ if 0 <= index < 2**7:
                return [index]
            case "case", [int(index)], _ if regions:
                return self.visit(regions[index if 0 <= index < len(regions) else -1], [], known)
            case "case", _, _ if self._has_platforms:  # It may yet be the platform that chooses. The lowering tells.
                return []
        is_call = operation.name == "call" or is_decomposed(operation)
        if is_call and operation.callees:
            return self.visit(self._module.function(operation.callees[0]), operands, {})
        for region in (
            *regions,
            *map(self._module.function, operation.callees if operation.name == "custom_call" else ()),
        ):
            self.visit(region, [], known)
        return []
