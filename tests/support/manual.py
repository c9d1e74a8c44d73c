"""Reads the samples of the README and the docs, which tests/docs runs.

A page's samples run in order in a folder of its own, which looks like a clone after `python examples/make_models.py`.

    python   runs in a namespace that the page's blocks share
    sh       runs in `bash -e`, and must succeed
    c        must compile
    text     right after a sample, is what it prints: `...` stands for anything, and all spacing is alike

Comments on the lines before a block say more:

    <!-- file: main.c -->     The block, in any language, is saved under that name, for a later one to use.
    <!-- needs: cc, cuda -->  The page stops here, as skipped, without these: programs, `cuda`, `opencl` or `ray`.
    <!-- run by: .ci/run -->  That script has the block's commands, which install or start the tests.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass
class Sample:
    line: int
    language: str
    code: str
    notes: dict[str, str] = field(default_factory=dict)
    output: str | None = None

    @property
    def needs(self):
        return self.notes.get("needs", "").replace(",", " ").split()


def parse(text):
    return MarkdownIt().parse(text)


def read_samples(text):
    samples, notes, follows_sample = [], {}, False
    for token in parse(text):
        if token.type == "html_block":
            notes |= dict(re.findall(r"<!-- (.+?): (.+?) -->", token.content))
            continue
        is_sample = token.type == "fence" and (token.info != "text" or "file" in notes)
        if is_sample:
            assert notes.keys() <= {"file", "needs", "run by"}, f"line {token.map[0]}: unknown comment in {notes}"
            samples.append(Sample(token.map[0] + 1, token.info, token.content, notes))
        elif token.type == "fence" and follows_sample:
            samples[-1].output = token.content
        notes, follows_sample = {}, is_sample
    return samples
