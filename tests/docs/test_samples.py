"""Runs every sample in the README and the docs. tests/support/manual.py has the rules."""

import contextlib
import doctest
import io
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import local_ray
from support.manual import PAGES, ROOT, read_samples

import tensorkiln

CLONED = ("benchmarks", "examples", "fuzz", "scripts", "tests")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in CLONED:
        (folder / name).symlink_to(ROOT / name)
    with contextlib.chdir(folder):
        runpy.run_path("examples/make_models.py", run_name="__main__")
    return folder


@pytest.fixture
def run_page(clone, request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(clone, tmp_path / "clone", symlinks=True))
    monkeypatch.setenv("HOME", local_ray.HOME)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def run_page(name, text):
        namespace = {"__name__": "__main__"}
        for sample in read_samples(text):
            place = f"{name}:{sample.line}"
            for need in sample.needs:
                provide(need, place, request)
            printed = run_sample(sample, place, namespace)
            if sample.output is not None:
                rules = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                assert doctest.OutputChecker().check_output(sample.output, printed, rules), f"{place} gave\n{printed}"

    return run_page


def provide(need, place, request):
    if need == "ray":
        request.getfixturevalue("ray_cluster")
    elif need in ("cuda", "opencl"):
        try:
            with tensorkiln.load("examples/classifier.pbtxt", device=need) as model:
                model.run("scores:0", {"points": [[1, 2]]})
        except tensorkiln.errors.UnavailableError as error:
            pytest.skip(f"{place} needs {need}: {error}")
    elif not shutil.which(need):
        pytest.skip(f"{place} needs the program {need}")


def run_sample(sample, place, namespace):
    """Returns what it prints."""
    if file := sample.notes.get("file"):
        Path(file).write_text(sample.code)
    elif script := sample.notes.get("run by"):
        for command in sample.code.replace("\n", "&&").split("&&"):
            assert command.strip() in (ROOT / script).read_text(), f"{script} lacks a command of {place}"
    elif sample.language == "python":
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(sample.code, place, "exec"), namespace)
        return printed.getvalue()
    elif sample.language == "sh":
        return run_program(["bash", "-e", "-o", "pipefail", "-c", sample.code], "", place)
    else:
        assert sample.language == "c", f"{place}: a block must be python, sh, c or text, or be saved as a file"
        provide("cc", place, None)
        return run_program(["cc", "-fsyntax-only", "-Wall", "-Werror", "-xc", "-"], sample.code, place)
    return ""


def run_program(command, text, place):
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, f"{place} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


@pytest.mark.parametrize("page", [x for x in PAGES if read_samples(x.read_text())], ids=lambda page: page.stem)
def test_page(run_page, page):
    run_page(page.name, page.read_text())


@pytest.mark.parametrize(
    "text",
    [
        "```python\nassert 1 == 2\n```",
        "```python\nprint(1)\n```\n\n```text\n2\n```",
        "```sh\nfalse\ntrue\n```",
        "<!-- file: a -->\n```text\n1\n```\n```sh\ncat a\n```\n```text\n2\n```",
        "- in a list\n\n  ```c\n  int x = ;\n  ```",
        "```bash\ntrue\n```",
        "<!-- need: cc -->\n```sh\ntrue\n```",
        "<!-- run by: .ci/run -->\n```sh\nmake check\n```",
    ],
)
def test_a_wrong_sample_fails(run_page, text):
    with pytest.raises(AssertionError):
        run_page("wrong.md", text)
