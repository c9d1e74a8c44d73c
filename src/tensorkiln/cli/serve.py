"""`tensorkiln serve`."""

from __future__ import annotations

from typer import Context

from tensorkiln.errors import UnavailableError

# The command parses its own flags, since TensorFlow Serving's switches may be given a value.
UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True}


def serve(context: Context) -> None:
    """Serve models over gRPC and REST, with TensorFlow Serving's flags and protocols."""
    from tensorkiln.serving import options

    chosen = options.parse(context.args)
    try:
        from tensorkiln.serving import server
    except ModuleNotFoundError as error:
        raise UnavailableError(f"serving needs {error.name}", hint="pip install 'tensorkiln[serve]'") from None
    server.main(chosen)
