"""The search for hidden state takes branches that no real call has. They must be judged rightly, and do no harm."""

import cProfile
import json
import math
import os
import queue
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import threading
import time
import timeit
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from math import sqrt
from os import remove
from unittest import mock

import numpy as np
import pytest
import torch
from test_hidden_state import Stateful, X, assert_passes

from support import assert_points_at, failure_unless_dense, refusal
from torch2trt._capture.isolation.system_calls import watched


def appended(path):
    with path.open("a") as file:
        file.write("more")


def edited(path):
    with open(path, "r+") as file:
        assert file.read() == "mine"
        file.truncate(0)


def written_whole(path):
    os.makedirs(path.parent / "new", exist_ok=True)
    with open(path.parent / "new" / "part", "w") as file:
        json.dump([1], file)
    os.replace(path.parent / "new" / "part", path)


WRITES = {
    "torch.save": lambda path: torch.save(X, path),
    "np.save": lambda path: np.save(path, np.ones(3)),
    "np.savez": lambda path: np.savez(path, ones=np.ones(3)),
    "tofile": lambda path: np.ones(3).tofile(str(path)),
    "write_text": lambda path: path.write_text("other"),
    "os.remove": lambda path: os.remove(path),
    "rmtree": lambda path: shutil.rmtree(path.parent),
    "append": appended,
    "edit": edited,
    "replace": written_whole,
}


@pytest.fixture
def path(tmp_path):
    """A file of the user's, which must be all that its folder has afterwards."""
    (tmp_path / "frame.npy").write_text("mine")
    yield tmp_path / "frame.npy"
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"frame.npy": "mine"}


def rarely(effect, path, then=lambda x: x):
    def step(self, x):
        if self.n % 100 == 0:
            effect(path)
            x = then(x)
        return x + 1

    return Stateful(step)


@pytest.mark.parametrize("name", WRITES)
def test_a_rare_write_converts_and_changes_no_file(name, path):
    assert_passes(rarely(WRITES[name], path))


def test_what_follows_a_rare_write_is_still_searched(path):
    assert_points_at(refusal(rarely(WRITES["torch.save"], path, torch.neg), X), "self.n % 100")


def test_a_first_call_that_saves_is_not_overwritten_by_the_trace(tmp_path):
    def step(self, x):
        if self.n == 1:
            torch.save(x, tmp_path / "first.pt")
        return x + 1

    assert_passes(Stateful(step))
    assert type(torch.load(tmp_path / "first.pt")) is torch.Tensor


EFFECTS = {
    "tarfile.open": lambda path: tarfile.open(path, "w").close(),
    "remove(path)": lambda path: remove(path),
    "subprocess.run": lambda path: subprocess.run(["rm", str(path)], check=True),
    "os.system": lambda path: os.system(f"rm {path}"),
    "threading.Thread": lambda path: threading.Thread(target=path.unlink).start(),
    "submit": lambda path: ThreadPoolExecutor().submit(path.unlink),
    "put(path)": lambda path: queue.Queue().put(path),
}


@pytest.mark.parametrize("source", EFFECTS)
def test_any_other_rare_effect_is_refused_before_it_happens(source, path):
    message = refusal(rarely(EFFECTS[source], path), X)
    assert "acts outside the model" in message
    assert_points_at(message, source)


def test_a_fault_in_the_watching_is_raised_and_hides_no_effect():
    effects = []
    faulty = mock.Mock(side_effect=[ZeroDivisionError, *[None] * 99])
    with pytest.raises(ZeroDivisionError), watched(print, lambda name, frame: effects.append(name), faulty):
        queue.Queue().put(1)
    assert effects == ["put"]


def test_an_effect_that_every_call_has_converts():
    def step(self, x):
        self.results.put(f"frame {self.n}")
        return x + 1

    assert_passes(Stateful(step, results=queue.Queue()))


def test_a_profiler_goes_on():
    profile = cProfile.Profile()
    profile.enable()
    try:
        before = sys.getprofile()
        assert_passes(Stateful(lambda self, x: x + 1))
        assert sys.getprofile() is before
    finally:
        profile.disable()


def meter(show, kept):
    def step(self, x):
        now = time.perf_counter()
        self.times.append(now - self.last)
        self.last = now
        self.shown = show(self)
        if self.n % 30 == 0:
            print(self.shown)
        return x + 1 if isinstance(self.n, (int, float)) else x

    return Stateful(step, times=kept, last=0.0, shown=None)


@pytest.mark.parametrize(
    "show",
    [
        lambda self: int(1 / np.mean(self.times)),
        lambda self: float(self.n) / math.fsum(self.times),
        lambda self: f"{sqrt(self.n):.1f} {statistics.mean(self.times):.3f} {np.array(self.times).std()}",
        lambda self: os.path.join("frames", time.strftime("%H%M"), time.strftime("%S", time.localtime())),
        lambda self: json.dumps({"frame": self.n, "seconds": self.times[-1]}),
    ],
)
@pytest.mark.parametrize("kept", [list, lambda: deque(maxlen=30)], ids=["list", "deque"])
def test_a_meter_converts(show, kept):
    assert_passes(meter(show, kept()))
    assert not {"int", "float", "len"} & set(globals())
    assert (np, math, sqrt) == (sys.modules["numpy"], sys.modules["math"], sys.modules["math"].sqrt)


CALCULATED = {
    "endswith": lambda self, x: -x if str(self.n).endswith("00") else x,
    "strftime": lambda self, x: -x if time.strftime("%Y") == "1999" else x,
    "int(time.strftime": lambda self, x: -x if int(time.strftime("%Y")) < 1999 else x,
    "default_timer": lambda self, x: -x if timeit.default_timer() < 0 else x,
    "float(self.n)": lambda self, x: -x if float(self.n) > 1e6 else x,
    "math.log10": lambda self, x: x * int(math.log10(self.n) / 6 + 1),
    "np.mean": lambda self, x: -x if np.mean([self.n, 0]) > 1e6 else x,
    "range(int(": lambda self, x: x * len(range(int(self.n / 1000) + 1)),
    "type(self.size) is int": lambda self, x: -x if int(self.n) > 999 and type(self.size) is int else x,
}


@pytest.mark.parametrize("source", CALCULATED)
def test_a_calculated_number_that_reaches_the_result_is_refused(source):
    assert_points_at(refusal(Stateful(CALCULATED[source], size=1), X), source)


def has_item(frames, index):
    try:
        return frames[index] is not None
    except IndexError:
        return False


@pytest.mark.parametrize(
    "is_long",
    [
        lambda self: self.frames[50:],
        lambda self: self.frames[:-10_000],
        lambda self: self.frames[self.window :] and not self.frames[self.window + 1 :],
        lambda self: self.frames[self.window * 20 :],
        lambda self: has_item(self.frames, 300),
        lambda self: len(self.frames[1:]) == 70,
        lambda self: sum(1 for _ in self.frames) > 200,
        lambda self: torch.stack(self.frames).shape[0] == 500 * self.window,
        lambda self: self.frames[5_000_000:],
        lambda self: self.frames[int(1e6) :],
        lambda self: self.frames[self.window * 300 :],
        lambda self: self.frames[self.window * self.window * 3600 :],
        lambda self: has_item(self.frames, 300_000),
        lambda self: len(self.frames[1:]) == self.window**3,
        lambda self: sum(1 for _ in self.frames) == self.window * 77,
        lambda self: sum(1 for _ in list(self.frames)) > 10**6,
    ],
)
def test_a_list_that_shows_its_length_without_len_is_refused(is_long):
    def step(self, x):
        self.frames.append(x)
        return -x if is_long(self) else x

    model = Stateful(step, frames=[], window=40)
    assert "self.frames" in refusal(model, X).split(" in /")[0]
    assert model.frames == []


def keeps_milliseconds(self, x):
    self.times.append(time.perf_counter_ns() // 1_000_000)
    if len(self.times) > 1_000_000:
        self.times = self.times[-100:]
    return x.clamp(max=1e6)


def keeps_a_second(self, x):
    now = time.time()
    self.times = [then for then in self.times if now - then < 1] + [now]
    print(f"{len(self.times)} frames a second")
    return x + 1


@pytest.mark.parametrize("step", [keeps_milliseconds, keeps_a_second])
def test_a_list_whose_length_never_reaches_the_result_converts(step):
    assert_passes(Stateful(step, times=[]))


def gain_of(self, key):
    return self.gains.get(key, 1)


KEYS = {
    "step{": lambda self, x: x * self.gains.get(f"step{self.n}", 1),
    "gain_of": lambda self, x: x * gain_of(self, f"step{self.n // 7}"),
    "step%d": lambda self, x: -x if "step%d" % self.n in self.gains else x,  # noqa: UP031
    ".format": lambda self, x: -x if self.template.format(self.n) in self.gains else x,
    "str(self.n)": lambda self, x: x * self.gains.get(str(self.n), 1),
    '"%d"': lambda self, x: x * self.gains.get("%d" % self.n, 1),  # noqa: UP031
    ".join": lambda self, x: x * self.gains.get("".join(["step", str(self.n)]), 1),
    "epoch": lambda self, x: x * self.gains.get(f"epoch{self.n // 100}_{self.n % 100}", 1),
    ":05d": lambda self, x: -x if f"{self.n:05d}.png" in ("00700.png", "00900.png") else x,
    "getattr": lambda self, x: x * getattr(self, f"gain_{self.n}", 1),
    "crc32": lambda self, x: -x if zlib.crc32(f"frame {self.n}".encode()) % 1000 == 0 else x,
    "re.search": lambda self, x: -x if re.search("7.*7", f"frame {self.n}") else x,
    "endswith": lambda self, x: -x if f"frame {self.n}".endswith("000") else x,
    "len(": lambda self, x: -x if len(f"frame {self.n}") > 10 else x,
    "strftime": lambda self, x: x * self.gains.get(f"step{time.strftime('%Y')}", 1),
}


@pytest.mark.parametrize("source", KEYS)
def test_a_number_that_reaches_the_result_through_a_string_is_refused(source):
    gains = {"step5000": 2, "epoch12_34": 3, "777": 4}
    assert_points_at(refusal(Stateful(KEYS[source], gains=gains, template="step{}", gain_600=2), X), source)


def test_a_number_in_a_key_that_is_only_written_converts():
    def step(self, x):
        self.notes[f"step{self.n}"] = {str(self.n): "done"}
        return x * self.gains["step5000"]

    assert_passes(Stateful(step, notes={f"step{n}": None for n in range(-50, 0)}, gains={"step5000": 2}))


def growing_text(self, x):
    self.text += "."
    return -x if self.text[50:] else x


def growing_keys(self, x):
    self.seen[self.n] = True
    return -x if 50 in self.seen else x


@pytest.mark.parametrize(("step", "name"), [(growing_text, "self.text"), (growing_keys, "self.seen")])
def test_anything_else_that_grows_is_refused_too(step, name):
    assert name in refusal(Stateful(step, text="", seen={}), X).split(" in /")[0]


def writes_through_contiguous(x):
    return x.contiguous().mul_(2) + x


def writes_through_reshape(x):
    y = x + 1
    y.reshape(2, -1).mul_(2)
    return y


@pytest.mark.parametrize(
    ("function", "source"), [(writes_through_contiguous, "contiguous()"), (writes_through_reshape, "reshape(")]
)
def test_a_write_that_shows_only_where_memory_is_shared_needs_dense_inputs(function, source):
    assert_points_at(failure_unless_dense(function, X), source)


@pytest.mark.parametrize(
    "function", [lambda x: x.as_strided((3, 2), (7, 2)), lambda x: torch.as_strided(x + 1, (3, 2), (7, 2), 1)]
)
def test_strides_that_suit_only_a_dense_input_need_one(function):
    message = failure_unless_dense(function, X)
    assert_points_at(message, "as_strided")
    assert ".contiguous()" in message


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1).contiguous().as_strided((3, 2), (7, 2), 1),
        lambda x: x.as_strided((3, 2), x.stride()[1:3]),
        lambda x: torch.vmap(lambda row: row.contiguous().reshape(-1) + 1)(x),
        lambda x: (x + 1).reshape(2, -1).mul_(2) + 1,
        lambda x: writes_through_reshape(x.contiguous()),
    ],
)
def test_what_suits_every_layout_converts(function):
    assert_passes(function)
