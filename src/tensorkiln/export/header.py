"""Writes NAME.h."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln import dtypes
from tensorkiln.export.program import Port, StaticProgram
from tensorkiln.support.target import Target

_TEMPLATE = """\
/* Made by tensorkiln export, for {machine.triple} ({machine.cpu}). Link with {name}.o -lm -lpthread.
 *
 * Tensors are dense and row-major, and aligned as their elements need. No output may overlap another tensor.
 */
#ifndef TENSORKILN_{name}_H
#define TENSORKILN_{name}_H

{inputs}

{outputs}

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {name}_model {name}_model;

/* Reads {name}.weights. With threads < 1, it uses every CPU that the process may. Returns NULL on failure. */
{name}_model *{name}_open(const char *weights_path, int threads);

/* Returns 0 on success. A handle keeps its variables and random state, and takes one call at a time. */
int {name}_run({name}_model *model, const void *const *inputs, void *const *outputs);

/* Why the handle's last run failed, or, given NULL, this thread's last failed open. */
const char *{name}_error(const {name}_model *model);

/* Ends the handle's threads and frees its memory. NULL is allowed. */
void {name}_close({name}_model *model);

#ifdef __cplusplus
}}
#endif

#endif
"""


def header(name: str, program: StaticProgram, machine: Target) -> str:
    inputs, outputs = _lines(name, "input", program.inputs), _lines(name, "output", program.outputs)
    return _TEMPLATE.format(name=name, machine=machine, inputs="\n".join(inputs), outputs="\n".join(outputs))


def _lines(name: str, side: str, ports: Sequence[Port]) -> Iterator[str]:
    prefix = f"#define {name}_{side.upper()}"
    yield f"{prefix}_COUNT {len(ports)}"
    for position, (key, type) in enumerate(ports):
        yield f"/* {side}s[{position}] is {_in_comment(key)}: {dtypes.name(type.dtype)} {list(type.shape)} */"
        yield f"{prefix}_{position}_BYTES {type.nbytes}"


def _in_comment(key: str) -> str:
    """Quotes a key as one line of ASCII, which can neither end a comment, start one nor hold a trigraph."""
    return ascii(key).replace("*", r"\x2a").replace("?", r"\x3f")
