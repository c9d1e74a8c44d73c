"""The arguments and options that several commands take."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tensorkiln.errors import InvalidArgumentError

Model = Annotated[Path, Argument(help="A SavedModel folder, a GraphDef (.pb, .pbtxt) or a .meta file.", readable=False)]
Tags = Annotated[str | None, Option(metavar="A,B", help="Which MetaGraph. By default the only one, or else serve.")]
Checkpoint = Annotated[Path | None, Option(help="A prefix or a folder. By default the model's own.", readable=False)]
_ENGINES = "auto|compiled|dataflow"
Engine = Annotated[
    str, Option(metavar=_ENGINES, help="How the graph runs.", autocompletion=lambda: _ENGINES.split("|"))
]
Device = Annotated[str, Option(metavar="NAME", help="cpu, cuda, cuda:N, opencl or opencl:N.")]
Threads = Annotated[int | None, Option(metavar="N", help="By default, the CPUs that this process may use.")]
SignatureName = Annotated[
    str | None, Option("--signature", metavar="NAME", help="By default the only one, or else serving_default.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--input", metavar="NAME=FILE.npy|LITERAL", help="One input, by signature key or tensor name. Repeatable."),
]
InputsFile = Annotated[
    Path | None, Option("--inputs", metavar="FILE.npz", help="Several inputs, each under its name.", readable=False)
]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="NAME=1,784", help="The shape of one input. Repeatable.")
]
Fetches = Annotated[
    list[str] | None,
    Option("--fetch", metavar="TENSOR", help="A tensor or an op to run, or an output of --signature. Repeatable."),
]
OutputFile = Annotated[
    Path | None, Option(metavar="FILE.npz", help="Save the results, and do not print them.", readable=False)
]
Cache = Annotated[
    Path | None, Option(metavar="DIR", help="A trusted folder of compiled programs. See `compile`.", readable=False)
]
Folders = Annotated[
    list[Path] | None,
    Option("--folder", metavar="DIR", help="Where the model may read and write files. Repeatable.", readable=False),
]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="Stop a request after this long.")]


def parse_shapes(assignments: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Parses the --shape options."""
    return {name: tuple(map(int, sizes)) for name, sizes in _split_shapes(assignments, (), "x=1,784").items()}


def parse_partial_shapes(assignments: Iterable[str]) -> dict[str, tuple[int | None, ...]]:
    """Parses --shape options in which ? is an open size."""
    shapes = _split_shapes(assignments, ("?",), "x=?,784")
    return {name: tuple(None if size == "?" else int(size) for size in sizes) for name, sizes in shapes.items()}


def _split_shapes(assignments: Iterable[str], marks: tuple[str, ...], example: str) -> dict[str, list[str]]:
    shapes = {}
    for assignment in assignments:
        name, _, text = assignment.rpartition("=")
        sizes = text.strip("[]() ").replace(",", " ").split()
        if not name or not all(size in marks or (size.isdecimal() and len(size) < 19) for size in sizes):
            raise InvalidArgumentError(f"--shape {assignment!r} must be NAME=SIZES, such as {example}")
        if name in shapes:
            raise InvalidArgumentError(f"--shape gives {name!r} twice")
        shapes[name] = sizes
    return shapes
