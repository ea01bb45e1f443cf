"""What a model reads from outside Python is refused where it can reach the result, unless it is read once."""

import configparser
import contextvars
import ctypes
import inspect
import json
import logging.handlers
import os
import queue
import socket
import sqlite3
import subprocess
import warnings
from os.path import exists

import numpy as np
import pytest
import torch
from test_hidden_state import Stateful, X, assert_passes

from support import assert_matches_eager, assert_points_at, refusal


@pytest.fixture
def members(tmp_path, monkeypatch):
    (tmp_path / "gain").write_text("2")
    (tmp_path / "lines").write_text("2\n" * 1000)
    np.save(tmp_path / "gain.npy", np.float32(2))
    torch.save(torch.tensor(2.0), tmp_path / "gain.pt")
    monkeypatch.setenv("MODEL_GAIN", "2")
    commands, database = queue.Queue(), sqlite3.connect(":memory:")
    for _ in range(1000):
        commands.put(2)
    near, far = socket.socketpair()
    with near, far, open(tmp_path / "lines") as file:
        far.sendall(b"2" * 1000)
        yield {
            "folder": tmp_path,
            "path": tmp_path / "gain",
            "file": file,
            "link": near,
            "commands": commands,
            "database": database,
            "libc": ctypes.CDLL(None),
            "parser": configparser.ConfigParser(),
            "kept": None,
        }
    database.close()


def count_in_a_file(self, x):
    count = int(self.path.read_text())
    self.path.write_text(str(count + 1))
    return -x if count > 10_000 else x


def count_in_the_environment(self, x):
    os.environ["MODEL_GAIN"] = str(count := int(os.environ["MODEL_GAIN"]) + 1)
    return -x if count > 10_000 else x


def reloads_now_and_then(self, x):
    if self.n % 1000 == 0:
        with open(self.path) as file:
            self.kept = json.load(file)
    return x * (self.kept or 2)


def reads_lines(self, x):
    with open(self.path) as file:
        return x * sum(float(line) for line in file)


def reads_settings(self, x):
    self.parser.read(self.folder / "settings.ini")
    return x * self.parser.getfloat("model", "gain", fallback=2)


def reads_if_there(self, x):
    try:
        return x * float((self.folder / "missing").read_text())
    except FileNotFoundError:
        return x


READERS = {
    "missing": reads_if_there,
    "count > 10_000": count_in_a_file,
    "if count > 10_000": count_in_the_environment,
    "json.load": reloads_now_and_then,
    "for line in file": reads_lines,
    "parser.read": reads_settings,
    "read_text": lambda self, x: x * float(self.path.read_text()),
    "read_bytes": lambda self, x: x * int(self.path.read_bytes()),
    "np.load": lambda self, x: x * float(np.load(self.folder / "gain.npy")),
    "np.loadtxt": lambda self, x: x * float(np.loadtxt(self.path)),
    "torch.load": lambda self, x: x * torch.load(self.folder / "gain.pt", weights_only=True),
    "readline": lambda self, x: x * float(self.file.readline()),
    "next(": lambda self, x: x * float(next(self.file)),
    "os.path.exists": lambda self, x: -x if os.path.exists(self.folder / "night") else x,
    ".exists()": lambda self, x: -x if (self.folder / "night").exists() else x,
    "if exists(": lambda self, x: -x if exists(self.folder / "night") else x,
    "listdir": lambda self, x: -x if len(os.listdir(self.folder)) > 50 else x,
    ".glob(": lambda self, x: -x if list(self.folder.glob("*.flag")) else x,
    "getenv": lambda self, x: -x if os.getenv("MODEL_FLIPS") == "yes" else x,
    "dusk": lambda self, x: -x if os.getenv("MODEL_MODE", "day") in {"dusk", "night"} else x,
    "in os.environ": lambda self, x: -x if "MODEL_FLIPS" in os.environ else x,
    "os.environ[": lambda self, x: x * float(os.environ["MODEL_GAIN"]),
    "recv": lambda self, x: x * int(self.link.recv(1)),
    "commands.get": lambda self, x: x * self.commands.get(),
    "commands.empty": lambda self, x: x if self.commands.empty() else x.neg(),
    "execute": lambda self, x: x * self.database.execute("select 2").fetchone()[0],
    "check_output": lambda self, x: x * int(subprocess.check_output(["echo", "2"])),
    "libc.rand": lambda self, x: -x if self.libc.rand() < 0 else x,
    "memory_allocated": lambda self, x: -x if torch.cuda.memory_allocated() < 0 else x,
}


@pytest.mark.parametrize("source", READERS)
def test_a_reading_that_may_reach_the_result_is_refused(source, members):
    assert_points_at(refusal(Stateful(READERS[source], **members), X), source)


def test_a_model_with_no_other_state_is_searched_too(members):
    path = members["path"]
    assert "read it once" in refusal(lambda x: x * float(path.read_text()), X)
    assert "MODEL_FLIPS" in refusal(lambda x: -x if os.environ.get("MODEL_FLIPS") else x, X)


def test_a_context_variable_is_state_too():
    def step(self, x):
        self.calls.set(self.calls.get() + 1)
        return -x if self.calls.get() > 100 else x

    calls = contextvars.ContextVar("calls", default=0)
    assert_points_at(refusal(Stateful(step, calls=calls), X), "> 100")
    assert calls.get() == 0


def test_a_counter_on_a_librarys_module_is_state_too():
    def function(x):
        torch.calls = getattr(torch, "calls", 0) + 1
        return -x if torch.calls > 100 else x

    assert_points_at(refusal(function, X), "> 100")
    assert not hasattr(torch, "calls")


def loads_once(self, x):
    if self.kept is None:
        path = self.folder / "gain.npy"
        self.kept = float(np.load(path)) * int(os.environ["MODEL_GAIN"]) if path.exists() else 1.0
    return x * self.kept


def test_what_is_read_once_gives_eagers_result(members):
    assert_matches_eager(Stateful(loads_once, **members), X)


def logs_to_a_folder(self, x):
    os.makedirs(self.folder / "logs", exist_ok=True)
    if not os.path.exists(self.folder / "logs" / "log"):
        (self.folder / "logs" / "log").touch()
    with open(self.folder / "logs" / "log", "a") as file:
        file.write(f"{self.n} {len(os.listdir(self.folder))} {inspect.stack()[0].function}\n")


def logs_if_asked(self, x):
    if os.environ.get("MODEL_DEBUG", "0").lower() in {"1", "true"} and int(os.getenv("RANK", "0")) == 0:
        print(x.shape, os.environ["MODEL_GAIN"])


def logs_readings(self, x):
    print(f"{int(self.path.read_text()) / 1000:.1f} degrees, {torch.cuda.memory_allocated() >> 20} MiB")
    self.libc.getpid.restype = ctypes.c_int
    print(self.libc.getpid())


def logs_through_handlers(self, x):
    if self.kept is None:
        self.kept = logging.Logger("frames")
        self.kept.addHandler(logging.handlers.RotatingFileHandler(self.folder / "log", maxBytes=99, delay=True))
    self.kept.warning("frame %d", self.n)
    self.kept.handlers[0].close()
    with warnings.catch_warnings(record=True):
        warnings.warn("slow", stacklevel=1)


@pytest.mark.parametrize(
    "aside",
    [
        logs_to_a_folder,
        logs_if_asked,
        logs_readings,
        logs_through_handlers,
        lambda self, x: self.path.write_text(str(int(self.path.read_text()) + 1)),
        lambda self, x: os.environ.update(MODEL_GAIN=str(int(os.environ["MODEL_GAIN"]) + 1)),
        lambda self, x: subprocess.run(["true"], check=True),
        lambda self, x: self.commands.get_nowait() if self.commands.qsize() > 5 else None,
    ],
)
def test_a_reading_that_never_reaches_the_result_converts(aside, members):
    def step(self, x):
        aside(self, x)
        return x + 1

    assert_passes(Stateful(step, **members))
