"""Many threads, many calls, many conversions, and conversions that are cut short."""

import ctypes
import gc
import locale
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from support import HAS_GPU, Net, as_module, assert_matches_eager, assert_same, convert, floats, on_device
from support.scorer import arguments, built, loaded, model
from torch2trt import ConversionError, _trt, trt
from torch2trt._base import interrupts
from torch2trt._evaluator import Evaluator
from torch2trt._ir.ports import Input, Output
from torch2trt._ir.signature import Signature
from torch2trt._ir.structure import Structure
from torch2trt._runtime import executor

MIB = 1 << 20
THREADS, CALLS = 8, 10_000


def memory():
    """Bytes in use. The GPU's own count takes in other processes, so it is left out among parallel workers."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    used = {"host": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")}
    if HAS_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        used["torch"] = torch.cuda.memory_allocated()
        if "PYTEST_XDIST_WORKER" not in os.environ:
            free, total = torch.cuda.mem_get_info()
            used["gpu"] = total - free
    return used


def assert_flat(before, most):
    growth = {kind: used - before[kind] for kind, used in memory().items()}
    assert max(growth.values()) < most, growth


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [None, True])
def test_threads_on_their_own_streams_keep_their_results(cuda_graphs):
    module = loaded(built().state_dict())
    module.cuda_graphs = cuda_graphs

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            calls = []
            for call in range(CALLS // THREADS):
                x, offset = (torch.randn(1 + (number + call // 25) % 4, 5, device="cuda") for _ in range(2))
                calls.append((x, offset, module(x, {"offset": offset, "gain": 2})))
            # Compared only now, so that a result that a later call overwrote is caught.
            x, offset, scores, labels = map(torch.cat, zip(*[(x, o, y["scores"], y["best"][0]) for x, o, y in calls]))
            assert_same({"scores": scores, "best": (labels, None)}, model(x, {"offset": offset, "gain": 2}), 1e-6)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def test_threads_take_turns_on_the_context_and_its_scratch_memory(monkeypatch):
    """On the CPU, with a context that copies its input, and streams that only note whom they wait for."""

    class Context:
        dtypes, input_names, output_names = dict.fromkeys("xy", torch.float32), ("x",), ("y",)
        last_stream = None

        def set_shapes(self, shapes):
            (self.count,) = shapes["x"]
            return [(shapes["x"], torch.float32)]

        def enqueue(self, addresses, stream):
            assert self.last_stream in (None, stream, local.awaited)
            time.sleep(0)  # TensorRT lets other threads run here
            ctypes.memmove(addresses[1], addresses[0], 4 * self.count)
            self.last_stream, local.awaited = stream, None

    def wait_stream(other):
        local.awaited = other.cuda_stream

    def work(number):
        local.stream, local.awaited = SimpleNamespace(cuda_stream=number, wait_stream=wait_stream), None
        inputs = [torch.randn(9)[1 : 2 + (number + call // 25) % 4] for call in range(CALLS // THREADS)]
        return torch.equal(torch.cat([run([x], True) for x in inputs]), torch.cat(inputs))

    local = threading.local()
    monkeypatch.setattr(executor, "Context", lambda *_: Context())
    monkeypatch.setattr(executor.Graphs, "capture_if_due", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: local.stream)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: local.stream.cuda_stream, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: False, raising=False)
    ports = [Input("x", torch.float32, (1,), (2,), (4,))], [Output("y", torch.float32)]
    signature = Signature(*ports, Structure.from_schema([0]), Structure.from_schema(0))
    run = executor.Executor(None, signature, torch.device("cpu"))
    with ThreadPoolExecutor(THREADS) as pool:
        assert all(pool.map(work, range(THREADS)))


@pytest.mark.gpu
def test_100_000_calls_leave_memory_flat():
    module, inputs = loaded(built().state_dict()), [arguments(batch) for batch in (1, 2, 3, 4)]
    module.cuda_graphs = True

    def call(count):
        for number in range(count):
            module(*inputs[number // 500 % 4])

    call(4000)
    before = memory()
    call(100_000)
    assert_flat(before, 4 * MIB)  # 42 bytes a call


@pytest.mark.parametrize("count", [pytest.param(10, marks=pytest.mark.rtx), pytest.param(50, marks=pytest.mark.gpu)])
def test_conversions_leave_memory_flat(count):
    def convert_and_drop():
        table = as_module(Net(lambda x, table: (x.relu(), table), table=torch.rand(50 * MIB // 4 // count)))
        converted = convert(table, torch.ones(2))
        if HAS_GPU:
            converted(torch.ones(2).cuda())
        return weakref.ref(converted), weakref.ref(table)

    for _ in range(3):
        convert_and_drop()
    before = memory()
    dropped = [reference for _ in range(count) for reference in convert_and_drop()]
    assert_flat(before, 24 * MIB)  # one copy of each model's weights would be 50
    assert not any(reference() for reference in dropped)


@pytest.mark.parametrize("keep_network", [False, True])
def test_weights_are_freed_even_if_the_network_never_is(keep_network, monkeypatch):
    """In TensorRT 8's bindings a network and its layers keep each other alive."""

    def create_network(builder):
        networks.append(true_create(builder))
        return networks[-1]

    def borrowed_weights(array):
        arrays.append(weakref.ref(array))
        return true_borrow(array)

    networks, arrays, true_create, true_borrow = [], [], _trt.create_network, _trt.borrowed_weights
    monkeypatch.setattr(_trt, "create_network", create_network)
    monkeypatch.setattr(_trt, "borrowed_weights", borrowed_weights)
    converted = convert(Net(lambda x, table: (x, table), table=floats(99)), floats(2), keep_network=keep_network)
    gc.collect()
    assert {array() is not None for array in arrays} == {keep_network}
    del converted
    gc.collect()
    assert networks and not any(array() is not None for array in arrays)


def test_a_network_that_a_user_takes_keeps_its_weights():
    table = floats(1 << 20)
    network = convert(Net(lambda x, table: (x, table), table=table), floats(2)).network
    memory()  # which gives freed memory back to the system
    assert torch.equal(Evaluator(network)({"input_0": floats(2)})["output_1"], table)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("stage", ["rehearsal", "trace", "build"])
def test_a_conversion_cut_short_leaves_the_model_and_torch_as_they_were(monkeypatch, stage, error):
    def fail(*_, **__):
        raise error

    def forward(x, seen):
        is_traced = type(x) is not torch.Tensor
        torch.rand(1)
        net.cache = x
        if stage == ("trace" if is_traced else "rehearsal"):
            seen.add_(1)
            with torch.enable_grad():
                fail()
        return F.relu(x)

    def state():
        patched = [dict(vars(owner)) for owner in (F, torch.Tensor, torch.autocast, nn.Module)]
        modes = _get_current_dispatch_mode(), torch._C._len_torch_function_stack(), torch.is_grad_enabled()
        hooks = [dict(owner._forward_hooks) for owner in net.modules()], dict(nn.modules.module._global_forward_hooks)
        own = sorted(vars(net)), net.seen.tolist(), x.tolist()
        return patched, modes, hooks, own, torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT)

    net, x = as_module(Net(forward, seen=torch.zeros(1))), on_device(floats(3))
    before = state()
    with monkeypatch.context() as patch, pytest.raises((error, ConversionError) if error is MemoryError else error):
        patch.setattr(trt.Builder, "build_serialized_network", fail)
        convert(net, x)
    assert state() == before
    assert_matches_eager(nn.ReLU(), x)


def test_a_build_leaves_the_locale_as_it_was(monkeypatch):
    def resetting(*arguments):
        locale.setlocale(locale.LC_ALL, "C")  # as TensorRT 8.5 does
        return build(*arguments)

    build, original = trt.Builder.build_serialized_network, locale.setlocale(locale.LC_CTYPE)
    monkeypatch.setattr(trt.Builder, "build_serialized_network", resetting)
    try:
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        convert(nn.ReLU(), floats(2))
        assert locale.setlocale(locale.LC_CTYPE) == "C.UTF-8"
    finally:
        locale.setlocale(locale.LC_CTYPE, original)


def test_ctrl_c_in_a_build_is_not_lost(monkeypatch, ctrl_c):
    def interrupted(builder, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(type(_trt.logger()), "log", lambda *_: presses and signal.raise_signal(presses.pop()))
            return build(builder, *arguments)

    presses = [signal.SIGINT]  # a second would come after the test, since the builder goes on
    build, handler = trt.Builder.build_serialized_network, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(trt.Builder, "build_serialized_network", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(nn.ReLU(), floats(2))
    interrupts.wait_for_abandoned_builds()
    assert signal.getsignal(signal.SIGINT) is handler
