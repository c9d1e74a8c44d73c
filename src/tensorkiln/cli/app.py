"""The `tensorkiln` command: its subcommands, the flags that all of them take, and its exit codes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from tensorkiln import __version__, flags
from tensorkiln.cli import bench, compile, export, inspect, run, serve
from tensorkiln.cli.progress_bar import ProgressBar
from tensorkiln.cli.terminal import show
from tensorkiln.errors import AbortedError, OpError
from tensorkiln.support import progress

_FLAGS_HELP = "\n\n".join(
    [
        "Flags, which may also be in TENSORKILN_FLAGS:",
        *(f"--{name}={flag.metadata['form']}: {flag.metadata['help']}" for name, flag in flags.DEFINITIONS.items()),
    ]
)

# Plain help, because the boxed kind shows each switch as if it took a <bool>.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, epilog=_FLAGS_HELP)
for _command in (run.run, inspect.inspect, bench.bench, compile.compile, export.export):
    app.command(short_help=_command.__doc__, epilog=_FLAGS_HELP)(_command)
app.command(short_help=serve.serve.__doc__, add_help_option=False, context_settings=serve.UNPARSED)(serve.serve)


def _print_version(asked: bool) -> None:
    if asked:
        show(f"tensorkiln {__version__}")
        raise typer.Exit


@app.callback()
def _tensorkiln(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Runs TensorFlow models as native code, without TensorFlow."""


def _split_flags(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separates the flags from the other arguments. A flag's name has an underscore, and only `serve` has options
    that do too.
    """
    found, rest, words = [], [], iter(arguments)
    for word in words:
        flag, name = flags.DEFINITIONS.get(word.removeprefix("--")), word.partition("=")[0]
        if word == "--":
            rest += [word, *words]
        elif not (name.startswith("--") and "_" in name) or (
            rest[:1] == ["serve"] and name[2:] not in flags.DEFINITIONS
        ):
            rest.append(word)
        elif flag and not isinstance(flag.default, bool) and (value := next(words, None)) is not None:
            found.append(f"{word}={value}")
        else:
            found.append(word)
    return found, rest


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    flag_words, rest = _split_flags(sys.argv[1:] if arguments is None else arguments)
    bar = ProgressBar(sys.stderr) if sys.stderr.isatty() else None
    try:
        with flags.overridden(flags.parse(flag_words, "the command line", flags.current())), progress.listening(bar):
            app(rest, prog_name="tensorkiln")
    except OpError as error:
        kind = next(base for base in type(error).__mro__ if base.__module__ == OpError.__module__)
        show(f"{kind.__name__}: {error}", sys.stderr)
        sys.exit(0 if isinstance(error, AbortedError) and error.exit_without_error else 1)
    sys.exit(0)
