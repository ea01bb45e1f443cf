"""What a build shows, and what Ctrl-C does to it."""

import contextlib
import io
import os
import re
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from torch import nn

from support import convert, floats
from torch2trt import _interrupts, _progress, trt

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
    monkeypatch.setattr(_progress, "_DELAY", 0)
    monkeypatch.setattr(_progress, "_INTERVAL", 0.01)


def watched(name):
    """As on TensorRT 8, which has no monitor."""
    return _progress.watched(SimpleNamespace(), name, lambda: False)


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
    monkeypatch.setattr(_progress, "_DELAY", PATIENCE)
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


def test_a_handler_that_does_not_raise_lets_the_build_finish(monkeypatch):
    before_the_build(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    received = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        assert convert(nn.ReLU(), floats(2)).engine is not None
    finally:
        signal.signal(signal.SIGINT, previous)
    assert received == [signal.SIGINT]


def test_an_event_loop_keeps_its_signals(ctrl_c):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    previous = signal.set_wakeup_fd(writer)
    try:
        with pytest.raises(KeyboardInterrupt), _interrupts.deferred():
            signal.raise_signal(signal.SIGINT)
        assert os.read(reader, 9) == bytes([signal.SIGINT])
    finally:
        assert signal.set_wakeup_fd(previous) == writer
        os.close(reader)
        os.close(writer)


# Each build is held in C, where no signal handler runs, until a line comes on stdin.
PROGRAM = """
import ctypes, signal, sys, threading, torch
from torch2trt import _progress, torch2trt, trt

def hold():
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    threading.Thread(target=lambda: (input(), libc.pthread_mutex_unlock(mutex))).start()
    libc.pthread_mutex_lock(mutex)

def build(builder, network, config):
    if not hasattr(config, "progress_monitor"):
        hold()
    plan = true_build(builder, network, config)
    print("cancelled" if plan is None else "finished")
    return plan

def phase_start(self, name, parent, count):
    true_start(self, name, parent, count)
    if parent:
        hold()

def convert():
    try:
        x = torch.rand(2, device="cuda" if torch.cuda.is_available() else "cpu")
        torch2trt(torch.nn.ReLU(), [x], build_cache=False, plugins=False)
    except KeyboardInterrupt:
        print("raised", file=sys.stderr)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
_progress._DELAY, _progress._INTERVAL = 0.3, 0.05
true_build, trt.Builder.build_serialized_network = trt.Builder.build_serialized_network, build
if hasattr(trt, "IProgressMonitor"):
    monitor = _progress._monitor_class()
    true_start, monitor.phase_start = monitor.phase_start, phase_start
    convert()
    del trt.IBuilderConfig.progress_monitor
convert()
"""


def test_ctrl_c_is_acknowledged_at_once_and_stops_the_build_where_tensorrt_can(terminal):
    stages = [(r"Building ReLU: \d+ s, [^\r]+ 0/\d+, [^\r]+ 0/\d+", "Stopping after this step")] * HAS_MONITOR
    stages.append((r"Building ReLU: \d+ s\r", "TensorRT must finish the build first"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal.device}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], bufsize=0, **pipes) as process:
        try:
            for progress, acknowledgement in stages:
                terminal.wait_for(progress)
                process.send_signal(signal.SIGINT)
                terminal.wait_for(f"Interrupted. {acknowledgement}")
                process.stdin.write(b"\n")
                terminal.wait_for(r"\r +\rraised")
                terminal.text = terminal.text.partition("raised")[2]
            assert process.communicate(timeout=PATIENCE)[0].split() == [b"cancelled"] * HAS_MONITOR + [b"finished"]
        finally:
            process.kill()
