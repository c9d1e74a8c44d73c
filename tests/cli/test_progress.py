import io
import sys
import threading
from contextlib import contextmanager

import pytest
import tensorflow as tf
from support.saved_files import tf1, write_graph

from tensorkiln.cli import app, progress_bar
from tensorkiln.cli.progress_bar import ProgressBar


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_count = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "kernels: 3 of 8" in text:
            self.has_count.set()
        return super().write(text)


@pytest.fixture(autouse=True)
def capable_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")


def test_long_work_shows_a_bar_which_then_vanishes(monkeypatch):
    monkeypatch.setattr(progress_bar, "_SECONDS_BEFORE_SHOWING", 0)
    terminal = Terminal()
    bar = ProgressBar(terminal)
    with pytest.raises(KeyboardInterrupt), bar.activity("Compiling"), bar.activity("Inner"):
        bar.advance("kernels", 3, 8)
        assert terminal.has_count.wait(600)
        raise KeyboardInterrupt
    show_cursor, erase_line = "\x1b[?25h", "\x1b[2K"
    assert "Compiling" in terminal.getvalue() and "Inner" not in terminal.getvalue()
    assert show_cursor in terminal.getvalue() and terminal.getvalue().endswith(erase_line)


def test_brief_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress_bar, "_SECONDS_BEFORE_SHOWING", 600)
    terminal = Terminal()
    with ProgressBar(terminal).activity("Compiling"):
        pass
    assert terminal.getvalue() == ""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_compile_reports_only_to_a_terminal(command, tmp_path, monkeypatch, is_terminal):
    heard = set()

    class Listener:
        def __init__(self, terminal):
            pass

        @contextmanager
        def activity(self, title):
            heard.add(title)
            yield

        def advance(self, stage, done, total):
            heard.add(stage)

    monkeypatch.setattr(app, "ProgressBar", Listener)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    path = write_graph(tmp_path / "graph.pb", lambda: tf.tanh(tf1.placeholder(tf.float32, [1], "x"), name="y"))
    # Dumping keeps the disk cache out of it.
    arguments = "--input", "x=[0]", "--fetch", "y", "--engine", "compiled", "--xla_dump_to=dump"
    assert command("run", path, *arguments) == (0, "y: float32 [1]\n[0.]\n", "")
    assert heard == ({"Compiling", "passes", "kernels"} if is_terminal else set())
