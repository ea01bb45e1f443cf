"""Ctrl-C ends a build at once on every TensorRT, and leaves nothing broken."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

from support import assert_matches_eager, convert, floats
from torch2trt import trt
from torch2trt._base import interrupts
from torch2trt._build import building

pytestmark = pytest.mark.usefixtures("ctrl_c")
HAS_MONITOR = hasattr(trt, "IProgressMonitor")
PATIENCE = 60  # seconds, and only a failing test waits for them


@pytest.fixture
def held_build(monkeypatch):
    """The first build gets a Ctrl-C, and then does not go on until it is let. `plans` are what builds came to."""

    def build(*given):
        if not threads:
            threads.append(threading.current_thread())
            os.kill(os.getpid(), signal.SIGINT)
            may_go_on.wait(PATIENCE)
        may_go_on.plans.append(true_build(*given))
        return may_go_on.plans[-1]

    may_go_on, threads, true_build = threading.Event(), [], trt.Builder.build_serialized_network
    may_go_on.plans = []
    monkeypatch.setattr(trt.Builder, "build_serialized_network", build)
    yield may_go_on
    may_go_on.set()
    for thread in threads:
        thread.join()


def test_ctrl_c_does_not_wait_for_the_builder_and_the_next_conversion_is_sound(held_build, monkeypatch, capsys):
    def build(*given):
        weights.extend(map(weakref.ref, given[-1][1]))
        return true_build(*given)

    weights, true_build, model = [], building.build, nn.Conv2d(2, 2, 1)
    monkeypatch.setattr(building, "build", build)
    with pytest.raises(KeyboardInterrupt):
        convert(model, floats(1, 2, 4, 4))
    gc.collect()
    assert not held_build.plans
    assert weights and all(array() is not None for array in weights)  # the builder still reads them
    held_build.set()
    assert_matches_eager(model, floats(1, 2, 4, 4))
    assert [plan is None for plan in held_build.plans] == [HAS_MONITOR, False]
    assert not interrupts.abandoned_jobs()
    assert "TensorRT" not in capsys.readouterr().err


def test_a_handler_that_does_not_raise_lets_the_build_finish(held_build):
    signal.signal(signal.SIGINT, lambda *_: held_build.set())
    assert_matches_eager(nn.ReLU(), floats(2))
    assert held_build.is_set()


def test_a_callback_runs_the_users_code_in_the_users_thread():
    def work():
        return threading.current_thread(), interrupts.in_the_callers_thread(threading.current_thread, None)

    builder, caller = interrupts.Job().run(work, None)
    assert caller is threading.current_thread() is not builder
    assert not builder.is_alive()
    with ThreadPoolExecutor(1) as pool:
        assert len(set(pool.submit(interrupts.Job().run, work, None).result())) == 1


def test_ctrl_c_in_the_users_code_lets_the_callback_return():
    answers = []

    def work():
        answers.append(interrupts.in_the_callers_thread(lambda: signal.raise_signal(signal.SIGINT), "nothing"))

    with pytest.raises(KeyboardInterrupt):
        interrupts.Job().run(work, None)
    interrupts.wait_for_abandoned_builds()
    assert answers == ["nothing"]


def test_the_builds_own_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        interrupts.Job().run(lambda: 1 / 0, None)


# The Ctrl-C comes from inside the true builder, at one of its messages, and that goes on as TensorRT 8's would.
PROGRAM = """
import atexit, os, signal, sys, threading, time, torch
atexit.register(print, "cleaned up", flush=True)
from torch2trt import _trt, torch2trt, trt
from torch2trt._base import interrupts

def log(self, *message):
    if interrupts._jobs and not sent:
        sent.append(os.kill(os.getpid(), signal.SIGINT))
    if threading.get_ident() in interrupts._jobs:
        time.sleep(float(sys.argv[1]))
    true_log(self, *message)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
if hasattr(trt, "IProgressMonitor"):
    del trt.IBuilderConfig.progress_monitor
device = "cuda" if torch.cuda.is_available() else "cpu"
x, model = torch.rand(1, 8, 9, 9, device=device), torch.nn.Conv2d(8, 8, 3).to(device)
earlier = torch2trt(torch.nn.ReLU(), [x], build_cache=False, plugins=False)
sent, true_log = [], type(_trt.logger()).log
type(_trt.logger()).log = log
try:
    torch2trt(model, [x], build_cache=False, plugins=False)
except KeyboardInterrupt:
    print("still building:", bool(interrupts.abandoned_jobs()))
    if sys.argv[2] == "handles":
        sys.exit(7)
    raise
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("pause", "response", "status"), [("0.3", "handles", 7), (str(10 * PATIENCE), "raises", -signal.SIGINT)]
)
def test_a_program_exits_cleanly_while_the_builder_is_at_work(pause, response, status):
    command = [sys.executable, "-c", PROGRAM, pause, response]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stdout) == (status, "still building: True\ncleaned up\n"), ended.stderr
