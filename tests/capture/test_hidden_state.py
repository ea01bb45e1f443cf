"""Python that a trace cannot see: what changes between calls is refused if it reaches the result, and only then."""

import datetime
import functools
import inspect
import itertools
import logging
import queue
import random
import time
from collections import deque
from random import uniform
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import torch2trt
from support import (
    as_module,
    assert_matches_eager,
    assert_points_at,
    checked_conversions,
    convert,
    failure_unless_dense,
    floats,
    on_device,
    refusal,
    runner,
)
from torch2trt._base.errors import Location
from torch2trt._capture.hidden_state.lineage import Lineage

X = floats(2, 3, 4, 6)
FRAMES = 0


class Stateful(nn.Module):
    """Counts its calls in `n`, and then calls `step`."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step, self.n = step, 0
        vars(self).update(attributes)

    def forward(self, x):
        self.n += 1
        return self.step(self, x)


def assert_passes(model, **options):
    verdict = torch2trt.check(as_module(model), [on_device(X)], **options)
    assert verdict, str(verdict)


@pytest.mark.parametrize("threshold", [1, 3, 100, 10_000])
def test_a_counter_with_any_threshold_is_refused(threshold):
    model = Stateful(lambda self, x: x * 2 if self.n > threshold else x)
    message = refusal(model, X)
    assert "self.n" in message.split("line")[0]
    assert_points_at(message, "self.n > threshold")
    assert type(model.n) is int
    assert model.n == 0


def every_fifth_frame(self, x):
    if self.n % 5 == 1:
        self.kept = x.relu()
    return x + self.kept


def later_gain(self, x):
    y = x * self.gain
    if self.n == 500:
        self.gain = 2.0
    return y


def epochs(self, x):
    if self.n % 100 == 0:
        self.gain += 1
    return -x if self.gain > 50 else x


def two_conditions(self, x):
    is_late = bool(self.n > 100)
    return -x if bool(self.n % 7 == 6) & is_late else x


def toggle(self, x):
    self.flag = not self.flag
    return x.flip(1) if self.flag else x


def stages(self, x):
    self.stage = {"a": "b", "b": "c", "c": "d", "d": "e", "e": "e"}[self.stage]
    return -x if self.stage == "e" else x


def mean_of_past(self, x):
    self.past.append(x)
    return sum(self.past) / len(self.past)


def full_window(self, x):
    self.frames.append(x)
    return torch.stack(self.frames).mean(0) if len(self.frames) == 64 else x


def delay_line(self, x):
    self.line.append(x)
    return x if self.line[0] is None else self.line[0]


def draining(self, x):
    return x * self.pending.pop() if self.pending else x


def queued(self, x):
    y = self.waiting.get() if self.waiting.qsize() == 20 else x
    self.waiting.put(x)
    return y


def rebound_window(self, x):
    self.frames = [*self.frames, x][-30:]
    return x if len(self.frames) < 30 else -x


def growing_tensor(self, x):
    self.kept = x if self.kept is None else torch.cat([self.kept, x])
    return x if self.kept.shape[0] < 40 else -x


def first_frame(self, x):
    self.kept = x.clone() if self.kept is None else self.kept
    return x - self.kept


def tensor_counter(self, x):
    self.kept = x.new_zeros(()) if self.kept is None else self.kept + 1
    return torch.where(self.kept > 100, -x, x)


def tensor_counter_in_python(self, x):
    self.kept = torch.zeros(()) if self.kept is None else self.kept.add_(1)
    return -x if self.kept > 100 else x


def numpy_counter(self, x):
    self.array[0] += 1
    return -x if self.array[0] > 100 else x


def rebuilt_record(self, x):
    self.record = (SimpleNamespace(count=self.record[0].count + 1),)
    return -x if self.record[0].count > 100 else x


def class_counter(self, x):
    Stateful.total = getattr(Stateful, "total", 0) + 1
    return -x if Stateful.total > 100 else x


def global_counter(self, x):
    global FRAMES
    FRAMES += 1
    return -x if FRAMES > 100 else x


def default_argument(self, x, seen=[]):  # noqa: B006
    seen.append(1)
    return -x if len(seen) > 100 else x


def with_state(step):
    return Stateful(
        step,
        kept=None,
        gain=1.0,
        flag=False,
        stage="a",
        past=deque(maxlen=3),
        frames=[],
        line=deque([None] * 50, maxlen=50),
        array=np.zeros(1),
        record=(SimpleNamespace(count=0),),
        ticks=itertools.count(),
        turns=itertools.cycle([1, 1, 1, 2]),
        generator=random.Random(0),
        numpy_generator=np.random.default_rng(0),
        by_frame={},
        pending=[2] * 100,
        waiting=queue.Queue(),
    )


# What the message must name, and the line.
REFUSED = {
    every_fifth_frame: ("self.kept", "x + self.kept"),
    later_gain: ("self.n", "self.n == 500"),
    epochs: ("self.gain", "self.gain > 50"),
    two_conditions: ("self.n", "self.n % 7"),
    toggle: ("self.flag", "x.flip(1)"),
    stages: ("self.stage", "-x if"),
    mean_of_past: ("self.past", "sum(self.past)"),
    full_window: ("self.frames", "== 64"),
    delay_line: ("self.line", None),
    draining: ("self.pending", "self.pending.pop()"),
    queued: ("self.waiting", None),
    rebound_window: ("self.frames", "< 30"),
    growing_tensor: ("self.kept", "self.kept"),
    (lambda self, x: -x if random.Random().random() < 1e-6 else x): ("random()", "random.Random()"),
    first_frame: ("self.kept", "x - self.kept"),
    tensor_counter: ("self.kept", "self.kept + 1"),
    tensor_counter_in_python: ("self.kept", "self.kept"),
    numpy_counter: ("self.array", "self.array[0] > 100"),
    rebuilt_record: ("self.record[0].count", "count > 100"),
    class_counter: ("Stateful.total", "Stateful.total > 100"),
    global_counter: ("FRAMES", "FRAMES > 100"),
    default_argument: ("seen", "len(seen)"),
    (lambda self, x: x * (1 + self.n // 1000)): ("self.n", "self.n // 1000"),
    (lambda self, x: x * [1, 2][min(self.n // 1000, 1)]): ("self.n", "self.n // 1000"),
    (lambda self, x: -x if int(self.n) == 777 else x): ("self.n", "777"),
    (lambda self, x: -x if self.n in {50, 60} else x): ("self.n", "50, 60"),
    (lambda self, x: -x if f"{self.n // 1000}" == "1" else x): ("self.n", "1000"),
    (lambda self, x: x.clamp(max=1e9) if self.n > 9 else x): ("self.n", "self.n > 9"),
    (lambda self, x: -x if next(self.ticks) > 100 else x): ("self.ticks", "self.ticks"),
    (lambda self, x: x * next(self.turns)): ("self.turns", "self.turns"),
    (lambda self, x: x.flip(1) if random.random() < 1e-6 else x): ("random()", "random.random()"),
    (lambda self, x: x.flip(1) if uniform(0, 1) < 1e-6 else x): ("uniform()", "uniform(0, 1)"),
    (lambda self, x: x.flip(1) if np.random.rand() < 1e-6 else x): ("rand()", "np.random.rand()"),
    (lambda self, x: -x if self.generator.random() < 1e-6 else x): ("random()", "self.generator"),
    (lambda self, x: -x if self.numpy_generator.random() < 1e-6 else x): ("random()", "self.numpy_generator"),
    (lambda self, x: -x if np.random.default_rng().random() < 1e-6 else x): ("random()", "default_rng"),
    (lambda self, x: random.choice([torch.relu] * 999 + [torch.neg])(x)): ("choice()", "random.choice"),
    (lambda self, x: x + torch.from_numpy(np.random.rand(6) // 1).to(x)): ("rand()", "from_numpy"),
    (lambda self, x: -x if time.time() < 0 else x): ("time.time()", "time.time()"),
    (lambda self, x: -x if datetime.datetime.now().hour > 24 else x): ("now()", "datetime.now()"),
}


@pytest.mark.parametrize("step", REFUSED, ids=[f"{step.__name__} {name}" for step, (name, _) in REFUSED.items()])
def test_what_changes_and_reaches_the_result_is_refused(step):
    model, (name, line) = with_state(step), REFUSED[step]
    message = refusal(model, X)
    assert name in message.split(" in /")[0]
    if line:
        assert_points_at(message, line)
    assert (model.n, model.kept, model.frames, model.array[0], FRAMES) == (0, None, [], 0, 0)
    assert (next(model.ticks), next(model.turns), model.generator.random()) == (0, 1, random.Random(0).random())
    assert not hasattr(Stateful, "total")


def test_a_plain_functions_closure_is_state_too():
    count = 0

    def function(x):
        nonlocal count
        count += 1
        return -x if count > 100 else x

    with pytest.raises(torch2trt.ConversionError, match="may depend on count"):
        torch2trt.torch2trt(function, [on_device(X)])
    assert count == 0


def logs(self, x):
    if self.n % 100 == 0:
        print(f"frame {self.n:5d}", "%d" % self.n, self.n)  # noqa: UP031
        logging.getLogger(__name__).warning("frame %d", self.n)
    assert self.n > 0
    return x + 1


def times_itself(self, x):
    start = time.perf_counter()
    y = x + 1
    self.frames.append(time.perf_counter() - start)
    while len(self.frames) > 30:
        self.frames.pop(0)
    self.gain = round(sum(self.frames) / len(self.frames), 3)
    self.by_frame[self.n] = start
    return y


def keeps_outputs(self, x):
    self.kept = x + 1
    self.frames.append(self.kept)
    self.past.append(self.kept)
    return self.frames[-1] * 2


def anchors(self, x):
    if self.kept is None or self.record != x.shape:
        self.kept, self.record = torch.ones_like(x[0]).cumsum(1), x.shape
    return x + self.kept


def anchors_by_count(self, x):
    if self.n == 1:
        self.kept = torch.arange(6, device=x.device)
    return x + self.kept


def growing_table(self, x):
    if x.shape[3] > self.gain:
        self.gain, self.kept = 6, torch.arange(12, device=x.device)
    return x + self.kept[: self.gain]


def workspace(self, x):
    self.kept = torch.empty_like(x) if self.kept is None else self.kept
    return self.kept.copy_(x) * 2


def layer_drop(self, x):
    is_dropped = self.training and random.uniform(0, 1) < 0.5
    chance, _ = np.random.uniform(0, 1), torch.rand([])
    return x if is_dropped or (self.training and chance < 0.5) else x + 1


def seeded(self, x):
    np.random.seed(3)
    return x * np.random.rand() + np.random.RandomState(0).rand()


@functools.lru_cache
def ramp(length, device):
    return torch.arange(length, device=device)


@pytest.mark.parametrize(
    "step",
    [
        logs,
        times_itself,
        keeps_outputs,
        anchors,
        anchors_by_count,
        growing_table,
        workspace,
        layer_drop,
        seeded,
        torch.inference_mode()(lambda self, x: x.mT.reshape(-1).half().float() + 1),
        lambda self, x: x + ramp(6, x.device),
    ],
)
def test_what_never_reaches_the_result_converts(step):
    assert_passes(with_state(step))


def test_a_counter_that_is_only_kept_gives_eagers_result():
    assert_matches_eager(Stateful(lambda self, x: x + 1), X)


def test_a_weight_that_each_call_computes_again_converts():
    assert_passes(prune.l1_unstructured(as_module(nn.Conv2d(3, 2, 1)), "weight", 0.5))


def test_the_first_calls_shape_must_not_reach_later_results():
    def step(self, x):
        self.kept = self.kept or x.shape[0]
        return x / self.kept

    assert "shapes of an earlier call" in refusal(with_state(step), X, max_batch_size=4)


LAYOUT_TESTS = {
    "x.is_contiguous()": lambda x: x * 2 if x.is_contiguous() else x,
    "(x + 1).is_contiguous()": lambda x: x * 2 if (x + 1).is_contiguous() else x,
    "channels_last": lambda x: x * 2 if x.is_contiguous(memory_format=torch.channels_last) else x,
    "x.stride(0) == 0": lambda x: x * 2 if x.stride(0) == 0 else x,
    "x.stride(-1)": lambda x: x * x.stride(-1),
    "storage_offset": lambda x: x + x.storage_offset(),
    "x.data_ptr()": lambda x: x * 2 if x.data_ptr() % 256 else x,
    "untyped_storage": lambda x: x * 2 if x.untyped_storage().data_ptr() % 4096 == 64 else x,
}


@pytest.mark.parametrize("source", LAYOUT_TESTS)
def test_a_result_that_depends_on_the_layout_is_refused_or_needs_dense_inputs(source):
    assert_points_at(
        (refusal if "data_ptr" in inspect.getsource(LAYOUT_TESTS[source]) else failure_unless_dense)(
            LAYOUT_TESTS[source], X
        ),
        source,
    )


def test_a_sample_that_is_not_dense_is_no_way_round():
    assert_points_at(refusal(LAYOUT_TESTS["x.is_contiguous()"], X.mT), "x.is_contiguous()")


def norm_by_layout(x):
    if x.is_contiguous():
        return F.layer_norm(x.permute(0, 2, 3, 1), (3,)).permute(0, 3, 1, 2)
    return (x - x.mean(1, True)) * (x.var(1, False, True) + 1e-5).rsqrt()


@pytest.mark.parametrize(
    "function", [norm_by_layout, lambda x: x.relu() if x.is_contiguous() else x.contiguous().relu()]
)
def test_a_layout_that_only_chooses_the_way_converts(function):
    assert_passes(function)


def positive(x):
    torch._assert_async((x > 0).all(), "depths are positive")
    return x.sqrt(), x.argmax()


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 3, "fp16_mode": True}])
def test_an_assertion_is_checked_on_each_call(options):
    x = on_device(X.abs() + 1)
    run = runner(convert(positive, x, **options))
    torch.testing.assert_close(run(x)[0], x.sqrt(), atol=4e-3, rtol=0)
    with pytest.raises(ValueError, match="depths are positive") as caught:
        run(-x)
    assert_points_at(str(caught.value), "_assert_async")
    assert "depths are positive" in refusal(positive, -x)


def test_an_assertion_that_random_values_break_converts():
    def function(x):
        torch._assert_async(x.sum() == 4)
        return x[x > 0.5].add_(1)

    with checked_conversions():
        run = runner(convert(function, torch.ones(4)))
    assert run(on_device(torch.tensor([0.0, 0, 1, 3]))).tolist() == [2, 4]
    with pytest.raises(ValueError, match="_assert_async fails"):
        run(on_device(torch.zeros(4)))


def test_the_search_hides_its_own_copies_from_function_modes():
    """One of them would take such a copy for whatever was last at its address."""
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    lineage = Lineage(Location)
    with lineage:
        index = torch.arange(3)
    with Watching():
        shape, *_ = lineage.describe(index)
    assert shape == (3,)
    assert "numpy" not in seen
