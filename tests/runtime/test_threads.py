"""When a CUDA graph may be captured beside other threads."""

import contextlib
import sys
import threading
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch2trt._base import interrupts
from torch2trt._runtime import graphs, threads


@pytest.fixture
def sleeper(monkeypatch):
    """The only other thread, whatever earlier tests have left running."""
    is_over = threading.Event()
    thread = threading.Thread(target=is_over.wait)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), thread])
    monkeypatch.setattr(interrupts, "_jobs", {})
    thread.start()
    yield thread
    is_over.set()
    thread.join()


def is_ever_safe():
    """A busy machine may leave a thread awake for a while."""
    for _ in range(50):
        with threads.held_back() as is_safe:
            if is_safe:
                return True
    return False


def test_a_sleeping_thread_is_no_obstacle(sleeper):
    assert is_ever_safe()


def test_nor_is_one_that_has_ended():
    thread = threading.Thread()
    thread.start()
    thread.join()
    assert any(time.sleep(0.001) or threads._is_asleep(thread) for _ in range(1000))


def test_a_running_thread_is(sleeper, monkeypatch):
    assert not threads._is_asleep(threading.current_thread())
    monkeypatch.setattr(threads, "_others", lambda: [sleeper, threading.current_thread()])
    assert not is_ever_safe()


def test_so_is_any_thread_beside_a_package_or_a_build_that_waits_for_the_device(sleeper, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pycuda", object())
        assert not is_ever_safe()
    assert not interrupts.Job().run(is_ever_safe, None)


def test_the_threads_of_jupyter_and_tqdm_never_are(monkeypatch):
    class Monitor(threading.Thread):
        __module__ = "tqdm._monitor"

    monkeypatch.setitem(sys.modules, "pycuda", object())
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), Monitor()])
    assert is_ever_safe()


def test_torchs_wait_for_the_device_comes_after_the_capture(monkeypatch):
    events = []
    monkeypatch.setattr(torch._C, "_cuda_synchronize", wait := lambda: events.append("wait"), raising=False)
    with ThreadPoolExecutor(1) as pool, threads.held_back():
        waiting = pool.submit(torch._C._cuda_synchronize)
        assert not futures.wait([waiting], 0.02).done
        events.append("capture")
    assert events == ["capture", "wait"]
    assert torch._C._cuda_synchronize is wait


def test_busy_threads_are_looked_at_ever_less_often(monkeypatch):
    looks, replays = [], graphs.Graphs()
    monkeypatch.setattr(threads, "held_back", lambda: contextlib.nullcontext(looks.append(1)))
    for _ in range(5000):
        replays.capture_if_due((1,), print, False)
    assert 10 < len(looks) < 15
