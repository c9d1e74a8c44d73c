import pytest

from tensorkiln.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder. Gives its exit code, its output and its errors."""

    def command(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        return caught.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return command
