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
    with atheris.instrument_imports(include=["tensorkiln.formats", "tensorkiln.hlo.parser", "tensorkiln.hlo.shapes"]):
        parse = TARGETS[name](Path(tempfile.mkdtemp(dir=Path(corpus).parent)))

    @atheris.instrument_func
    def test_one_input(data: bytes) -> None:
        with suppress(OpError):
            parse(data)

    atheris.Setup([program, corpus, *options], test_one_input)
    atheris.Fuzz()
