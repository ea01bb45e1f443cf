"""A conversion leaves the model, the process and its other threads as they were, and gives up on what has no end."""

import queue
import random
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch

import torch2trt
from support import DEVICE, Net, as_module, assert_points_at, convert, floats, on_device, refusal, runner
from torch2trt._capture.rehearsal import runs

X = floats(2, 3)
FEATURES = {}


def checked(model, **options):
    return torch2trt.check(as_module(model), [on_device(X)], **options)


def test_a_lazy_module_is_refused_and_still_works():
    model = as_module(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    assert "Call the model once" in refusal(model, X)
    assert model(on_device(X)).shape == (2, 3)
    assert checked(model)


def test_a_lazy_module_that_is_never_called_is_no_obstacle():
    assert checked(Net(lambda x, unused: x + 1, unused=nn.LazyLinear(3)))


class Tap:
    __slots__ = ("last",)
    shared = None

    def hook(self, module, inputs, output):
        self.last = Tap.shared = output


@pytest.mark.parametrize("fails", [False, True])
def test_hooks_keep_nothing_of_a_conversion(fails):
    closed, listed, record, tap, last = {"old": 1}, [], SimpleNamespace(), Tap(), None

    def rebind(module, inputs, output):
        nonlocal last
        last = record.output = output

    layer = nn.Linear(3, 3)
    layer.register_forward_hook(lambda module, inputs, output: closed.update(old=output, new=output))
    layer.register_forward_hook(lambda module, inputs, output: FEATURES.update(layer=output))
    layer.register_forward_hook(lambda module, inputs, output, into=listed: into.append(output))
    layer.register_forward_hook(rebind)
    layer.register_forward_hook(tap.hook)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: listed.append(output)):
        verdict = checked(Net(lambda x, layer: layer(x).tolist() if fails else layer(x), layer=layer))
    assert bool(verdict) != fails
    assert (closed, listed, vars(record), last, FEATURES, Tap.shared) == ({"old": 1}, [], {}, None, {}, None)
    assert not hasattr(tap, "last")


def test_a_queue_is_left_with_real_tensors_only():
    layer, outputs = nn.ReLU(), queue.Queue()
    layer.register_forward_hook(lambda module, inputs, output: outputs.put(("relu", output)))
    assert checked(layer)
    assert {type(output) for _, output in outputs.queue} == {torch.Tensor}


def test_replaced_data_and_shapes_are_put_back():
    def forward(x, weight, table):
        weight.data = weight.data * 2
        return x * weight + table.unsqueeze_(0)

    model = as_module(Net(forward, weight=nn.Parameter(torch.ones(3)), table=torch.ones(3)))
    refusal(model, X)
    assert model.weight.tolist() == model.table.tolist() == [1, 1, 1]


def draws():
    return torch.rand(1, device=DEVICE).item(), torch.rand(1).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)


def test_another_threads_random_numbers_go_on_as_if_nothing_ran():
    seen = []

    def draw():
        seen.append((draws(), time.time()))

    def forward(x):
        torch.rand(2, device=x.device), torch.randperm(4), torch.dropout(x, 0.5, True), torch.randn_like(x)
        random.random(), np.random.randn(2), torch.manual_seed(5)
        thread = threading.Thread(target=draw)
        thread.start(), thread.join()
        return x + 1

    seed()
    assert checked(forward)
    draw()
    seed()
    assert len(seen) > 3
    assert [numbers for numbers, _ in seen] == [draws() for _ in seen]
    assert {type(clock) for _, clock in seen} == {float}


def process_state():
    flags = {name: value for name, value in vars(_python_dispatch).items() if name.startswith("_is_in")}
    return torch.autocast.__init__, random.random, np.random.rand, time.time, torch.manual_seed, sys.gettrace(), flags


def test_threads_may_convert_at_once():
    def forward(x, layer):
        time.sleep(0.002)  # so that the other threads get their turn
        return nn.functional.hardshrink(layer(x))[x > 0]

    def check():
        verdicts.append(checked(Net(forward, layer=nn.Linear(3, 3)), max_batch_size=4))

    verdicts = []
    check()
    before, threads = process_state(), [threading.Thread(target=check) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(map(bool, verdicts)) == [True] * 5
    assert process_state() == before


def test_a_gradient_is_traced_in_the_callers_thread():
    def forward(x):
        if type(x) is not torch.Tensor:
            assert not torch._C._is_multithreading_enabled()  # on the CPU, autograd has no thread of its own anyway
        with torch.enable_grad():
            y = x.detach().requires_grad_()
            return torch.autograd.grad((y * y).sum(), y)[0]

    assert checked(forward)
    assert torch._C._is_multithreading_enabled()


@pytest.mark.skipif(not hasattr(torch, "cond"), reason="this torch has no torch.cond")
def test_cond_works_as_before_afterwards():
    def forward(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))

    convert(forward, X)
    assert torch.equal(forward(X.abs()), X.abs().sin())


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="this torch cannot suspend torch.compile")
def test_a_compiled_model_is_still_compiled_afterwards():
    graphs = []
    function = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert checked(function)
    function(X)
    assert len(graphs) == 1


def test_an_endless_loop_is_refused_at_its_line(monkeypatch):
    def forward(x):
        while True:
            try:  # noqa: SIM105
                x = x + 1
            except Exception:
                pass

    monkeypatch.setattr(runs, "MOST_OPS", 500)
    message = refusal(forward, X)
    assert "operations in one call" in message
    assert_points_at(message, "x + 1")


def test_deeply_nested_attributes_need_no_recursion():
    model = nn.ReLU()
    model.nest = []
    for _ in range(5000):
        model.nest = [model.nest]
    assert checked(model)


def test_an_export_to_onnx_leaves_the_generator_alone():
    pytest.importorskip("onnx")

    def function(x):
        torch.rand(x.shape[0])
        return x + 1

    x, before = torch.ones(2, 3), torch.get_rng_state()
    converted = convert(function, x, use_onnx=True, verify=False)
    assert torch.equal(torch.get_rng_state(), before)
    assert runner(converted)(on_device(x)).tolist() == [[2] * 3] * 2
