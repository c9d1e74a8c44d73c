"""Runs atheris on the parsers that we wrote. A seed is one run of libFuzzer on one of them."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fuzz.parsers.targets import TARGETS

SEEDS = range(2 * len(TARGETS))

_ROOT = Path(__file__).parents[2]


def run(seeds: range, inputs: int = 25_000) -> Iterator[str]:
    from fuzz.parsers import corpora

    for seed in seeds:
        name = sorted(TARGETS)[seed % len(TARGETS)]
        with tempfile.TemporaryDirectory() as folder:
            (corpus := Path(folder, "corpus")).mkdir()
            for number, content in enumerate(corpora.CORPORA[name]()):
                (corpus / str(number)).write_bytes(content)
            options = [f"-runs={inputs}", f"-seed={seed + 1}", "-timeout=120", f"-artifact_prefix={folder}/"]
            command = [sys.executable, "fuzz/parsers/driver.py", name, corpus, *options]
            ended = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            log = ended.stdout.decode(errors="backslashreplace")
            if ended.returncode:
                culprits = [file.read_bytes() for file in Path(folder).glob("*-*")]
                yield f"seed {seed}, {name}, on {culprits}:\n{log[-3000:]}"
            else:
                print(f"{name}: {inputs} inputs, {re.findall(r'DONE +cov: ([0-9]+)', log)[-1]} edges covered")
