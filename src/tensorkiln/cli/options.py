"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[Path, Argument(help="A SavedModel folder, a GraphDef (.pb, .pbtxt) or a .meta file.", readable=False)]
Tags = Annotated[str | None, Option(metavar="A,B", help="Which MetaGraph. By default the only one, or else serve.")]
Checkpoint = Annotated[Path | None, Option(help="A prefix or a folder. By default the model's own.", readable=False)]
Engine = Annotated[str, Option(metavar="auto|compiled|dataflow", help="How the graph runs.")]
Device = Annotated[str, Option(metavar="NAME", help="Where programs run.")]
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
Fetches = Annotated[
    list[str] | None,
    Option("--fetch", metavar="TENSOR", help="A tensor or an op to run, or an output of --signature. Repeatable."),
]
