"""What a build shows."""

import contextlib
import io
import os
import re
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

from support import convert, floats
from torch2trt import trt
from torch2trt._base import status_line
from torch2trt._build import progress

termios = pytest.importorskip("termios")
HAS_MONITOR = hasattr(trt, "IProgressMonitor")
PATIENCE = 120  # seconds, and only a failing test waits for them


class Terminal:
    def __init__(self):
        self.screen, self.device = os.openpty()
        self.stream, self.text = os.fdopen(self.device, "w"), ""

    def read(self, timeout=0):
        while select.select([self.screen], [], [], timeout)[0]:
            self.text, timeout = self.text + os.read(self.screen, 4096).decode(), 0
        return self.text

    def wait_for(self, pattern):
        while not re.search(pattern, self.text):
            before = self.text
            assert self.read(PATIENCE) != before, before
            assert "Traceback" not in self.text

    def visible(self):
        line = ""
        for part in self.read().split("\r"):
            line = part + line[len(part) :]
        return line.strip()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    made = Terminal()
    with made.stream:
        yield made
    os.close(made.screen)


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(status_line, "_DELAY", 0)
    monkeypatch.setattr(status_line, "_INTERVAL", 0.01)


def watched(name):
    """As on TensorRT 8, which has no monitor."""
    return progress.Progress(name).shown()


def before_the_build(monkeypatch, act):
    build = trt.Builder.build_serialized_network
    monkeypatch.setattr(trt.Builder, "build_serialized_network", lambda *given: (act(), build(*given))[1])


def test_a_long_build_has_one_line_which_goes_with_its_thread(terminal, hasty, monkeypatch):
    before_the_build(monkeypatch, lambda: terminal.wait_for(r"Building ReLU: \d+ s"))
    threads = threading.enumerate()
    with contextlib.redirect_stderr(terminal.stream):
        convert(nn.ReLU(), floats(2))
    assert terminal.visible() == ""
    assert "\n" not in terminal.text
    assert threading.enumerate() == threads


def test_a_short_build_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(status_line, "_DELAY", PATIENCE)
    with contextlib.redirect_stderr(terminal.stream):
        convert(nn.ReLU(), floats(2))
    assert terminal.read() == ""


def test_logs_get_nothing_and_cost_no_thread(terminal, hasty, monkeypatch, tmp_path):
    monkeypatch.setenv("TERM", "dumb")
    threads = threading.enumerate()
    with open(tmp_path / "log", "w") as file:
        for stream in (file, terminal.stream, io.StringIO(), None):
            with contextlib.redirect_stderr(stream), watched("Net"):
                assert threading.enumerate() == threads
    assert (tmp_path / "log").read_text() == terminal.read() == ""


def test_a_notebook_gets_the_line(hasty):
    class OutStream(io.StringIO):
        __module__ = "ipykernel.iostream"

        def flush(self):
            flushed.set()

    flushed = threading.Event()
    with contextlib.redirect_stderr(OutStream()) as stream, watched("Net"):
        assert flushed.wait(PATIENCE)
    assert stream.getvalue().startswith("\rBuilding Net: ")


def test_the_line_never_wraps(terminal, hasty):
    fcntl = pytest.importorskip("fcntl")
    fcntl.ioctl(terminal.device, termios.TIOCSWINSZ, bytes([24, 0, 20, 0, 0, 0, 0, 0]))
    with contextlib.redirect_stderr(terminal.stream), watched("Net" * 20):
        terminal.wait_for("Building Net")
    assert max(map(len, terminal.read().split("\r"))) == 19


def test_nested_and_concurrent_builds_take_turns_on_the_line(terminal, hasty):
    def other():
        with watched("Other"):
            has_started.set()
            may_end.wait(PATIENCE)

    has_started, may_end = threading.Event(), threading.Event()
    with contextlib.redirect_stderr(terminal.stream), ThreadPoolExecutor() as pool:
        with watched("First"):
            terminal.wait_for("First")
            pool.submit(other)
            with watched("Nested"):
                assert has_started.wait(PATIENCE)
        terminal.wait_for("Other")
        may_end.set()
    assert re.fullmatch(r"(\rBuilding First: \d+ s\r)+\r +\r(\rBuilding Other: \d+ s\r)+\r +\r", terminal.read())


@pytest.mark.skipif(not HAS_MONITOR, reason="TensorRT 8 tells nothing of its progress")
def test_the_line_has_the_builders_phases(terminal, hasty, monkeypatch):
    def phase_start(self, name, parent, count):
        true_start(self, name, parent, count)
        if parent:
            terminal.wait_for(r"Building ReLU: \d+ s, [^\r]+ \d+/\d+, [^\r]+ 0/\d+")

    true_start = progress._monitor_class().phase_start
    monkeypatch.setattr(progress._monitor_class(), "phase_start", phase_start)
    with contextlib.redirect_stderr(terminal.stream):
        convert(nn.ReLU(), floats(2))
    assert " 0/" in terminal.text
