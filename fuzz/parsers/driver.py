"""`driver.py TARGET [libFuzzer's arguments]`. libFuzzer ends its process, so each run needs one of its own."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

if __name__ == "__main__":
    sys.path += [".", "tests"]
    from fuzz.parsers.targets import TARGETS
    from tensorkiln.errors import OpError

    program, name, corpus, *options = sys.argv
    watched = [f"tensorkiln.{name}" for name in ("formats", "hlo.parser", "hlo.shapes", "stablehlo")]
    with atheris.instrument_imports(include=watched):
        parse = TARGETS[name](Path(tempfile.mkdtemp(dir=Path(corpus).parent)))

    @atheris.instrument_func
    def test_one_input(data: bytes) -> None:
        with suppress(OpError):
            parse(data)

    atheris.Setup([program, corpus, *options], test_one_input)
    atheris.Fuzz()
