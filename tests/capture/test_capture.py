"""Each way in which a trace can differ from eager in silence. The model must convert exactly, or be refused."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    DEVICE,
    Net,
    as_module,
    assert_matches_eager,
    assert_points_at,
    assert_same,
    convert,
    floats,
    on_device,
    refusal,
    runner,
)
from torch2trt.trt_module import engine_of

X = floats(2, 3, 4, 6)
DYNAMIC = {"min_shapes": [(1, 3, 2, 2)], "max_shapes": [(4, 3, 9, 9)]}
OTHER_SHAPES = [[floats(1, 3, 2, 2)], [floats(4, 3, 9, 9)], [floats(3, 3, 5, 7)]]


class Stateful(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.step = forward
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, x)


def test_a_rebound_buffer_is_state_and_is_put_back():
    def forward(self, x):
        self.count = self.count + 1
        return x * 2

    model = as_module(Stateful(forward))
    count = model.count
    assert list(convert(model, X).get_state()) == ["count"]
    assert model.count is count
    assert count == 0


def test_a_write_to_a_buffer_is_state_and_is_undone():
    model = as_module(Stateful(lambda self, x: x * self.count.add_(1)))
    assert list(convert(model, X).get_state()) == ["count"]
    assert model.count == 0


def test_a_python_counter_is_refused():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    model = Stateful(forward, calls=0)
    assert_points_at(refusal(model, X), "x * self.calls")
    assert model.calls == 0


def test_the_previous_frame_kept_in_an_attribute_is_refused():
    def forward(self, x):
        change = x if self.previous is None else x - self.previous
        self.previous = x
        return change * 2

    model = Stateful(forward, previous=None)
    assert_points_at(refusal(model, X), "x - self.previous")
    assert model.previous is None


def test_pythons_random_numbers_are_refused():
    generator = random.Random(0)
    assert_points_at(refusal(lambda x: x * generator.random(), X), "generator.random()")


def test_a_test_that_tells_a_traced_tensor_from_a_real_one_is_refused():
    def forward(x):
        if x.__class__ is torch.Tensor:
            return x.relu()
        return x.sigmoid()

    assert_points_at(refusal(forward, X, **DYNAMIC), "x.relu()")


def test_such_a_test_that_changes_only_a_number_is_refused():
    assert "differs from eager" in refusal(lambda x: x * (2 if x.__class__ is torch.Tensor else 3), X, **DYNAMIC)


def cached_grid(self, x):
    if self.grid is None:
        self.grid = torch.arange(x.shape[3], device=x.device).float()
    return x + self.grid


def test_a_lazily_cached_grid_converts_and_does_not_spoil_the_model():
    model = as_module(Stateful(cached_grid, grid=None))
    converted = convert(model, torch.ones_like(X))
    assert model.grid is None
    x = on_device(X)
    assert_same(runner(converted)(x), model(x), 1e-6)
    assert type(model.grid) is torch.Tensor


def test_a_cache_keyed_by_shape_stays_dynamic():
    def forward(self, x):
        if self.grids[0] is None or self.grids[0].shape[0] != x.shape[3]:
            self.grids[0] = torch.arange(x.shape[3], device=x.device).float()
        return x + self.grids[0]

    assert_matches_eager(Stateful(forward, grids=[None]), X, also=OTHER_SHAPES, **DYNAMIC)


def test_a_grid_cached_for_one_shape_is_refused_for_others():
    model = as_module(Stateful(cached_grid, grid=None))
    model(on_device(X))
    assert_points_at(refusal(model, X, **DYNAMIC), "x + self.grid")


FROZEN = {
    "[2] * x.shape[0]": lambda x: x * sum([2] * x.shape[0]),
    "range(x.shape[0])": lambda x: sum(x[index] for index in range(x.shape[0])),
    "for image in x": lambda x: torch.stack([image.sum() for image in x]),
}


@pytest.mark.parametrize("source", FROZEN)
def test_freezing_a_dynamic_size_is_refused_at_its_line(source):
    assert_points_at(refusal(FROZEN[source], X, **DYNAMIC), source)
    assert_matches_eager(FROZEN[source], X)


@pytest.mark.parametrize("sample_batch", [1, 2])
def test_a_branch_on_a_batch_of_one_is_refused(sample_batch):
    def forward(x, conv):
        y = conv(x)  # which itself asks whether the batch is 1
        return y.relu() if x.shape[0] == 1 else y

    message = refusal(Net(forward, conv=nn.Conv2d(3, 3, 1)), floats(sample_batch, 3, 4, 6), max_batch_size=4)
    assert_points_at(message, "x.shape[0] == 1")


def test_a_sample_with_a_batch_of_one_stays_dynamic():
    also = [[floats(3, 3, 4, 6)]]
    assert_matches_eager(lambda x: x.view(x.size(0), -1) - x.mean(), X[:1], max_batch_size=4, also=also)


def test_a_branch_that_the_whole_range_takes_converts():
    assert_matches_eager(lambda x: x.relu() if x.shape[2] < 10 else x, X, also=OTHER_SHAPES, **DYNAMIC)


def test_a_branch_that_fails_inside_the_range_is_checked_on_each_call():
    def forward(x):
        return x.relu() if x.shape[3] % 2 == 0 else -x

    shapes = {"min_shapes": [(2, 3, 4, 2)], "max_shapes": [(2, 3, 4, 8)]}
    converted = assert_matches_eager(forward, X, also=[[floats(2, 3, 4, 4)]], **shapes)
    with pytest.raises(ValueError, match=r"input_0.shape\[3\] is 5") as caught:
        runner(converted)(on_device(floats(2, 3, 4, 5)))
    assert_points_at(str(caught.value), "x.shape[3] % 2")


def test_inputs_whose_batches_must_agree_are_checked_on_each_call():
    converted = assert_matches_eager(lambda a, b: torch.cat([a, b], 1), floats(2, 3), floats(2, 4), max_batch_size=4)
    with pytest.raises(ValueError, match="valid only where"):
        runner(converted)(*on_device([floats(2, 3), floats(3, 4)]))


def test_a_convolutions_choice_of_backend_leaves_no_guard():
    also = [[floats(batch, 3, 4, 6)] for batch in (1, 15, 16, 40)]
    converted = assert_matches_eager(nn.Conv2d(3, 2, 1), X, max_batch_size=40, also=also)
    assert engine_of(converted).signature.conditions == []


def under_autocast(x, conv):
    with torch.autocast("cuda"):
        return conv(x)


@pytest.mark.rtx
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_cuda_autocast_is_refused_in_a_cpu_capture():
    message = refusal(Net(under_autocast, conv=nn.Conv2d(3, 2, 1)), X)
    assert "CUDA autocast has no effect" in message
    assert_points_at(message, "torch.autocast")


@pytest.mark.gpu
def test_cuda_autocast_is_followed_on_a_gpu():
    assert_matches_eager(Net(under_autocast, conv=nn.Conv2d(3, 2, 1)), X, tolerance=4e-3)


LEAVES_TORCH = {
    ".numpy()": lambda x: x + torch.from_numpy(x.cpu().numpy()).to(x.device),
    "np.asarray": lambda x: x + torch.as_tensor(np.asarray(x.cpu()), device=x.device),
    ".tolist()": lambda x: x * np.median(x.tolist()),
    ".item()": lambda x: x.roll(x.argmax().item()),
    "float(": lambda x: x / math.gamma(float(x.max())),
}


@pytest.mark.parametrize("source", LEAVES_TORCH)
def test_values_that_leave_torch_are_never_frozen(source):
    assert_points_at(refusal(LEAVES_TORCH[source], X), source)


def test_a_models_own_except_cannot_hide_a_value_that_is_read():
    def forward(x):
        try:
            return x.roll(x.argmax().item())
        except Exception:
            return x

    assert_points_at(refusal(forward, X), ".item()")


def test_constants_may_be_read_by_python():
    model = Net(lambda x, gains: x * gains[1].item() if gains.sum() > 0 else x, gains=torch.tensor([1.0, 3.0]))
    assert_matches_eager(model, X)


def test_an_autograd_function_is_traced_through():
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

    assert_matches_eager(lambda x: Swish.apply(x).add_(1), X, also=OTHER_SHAPES, **DYNAMIC)


def test_forward_hooks_are_part_of_the_model():
    conv = nn.Conv2d(3, 2, 1)
    conv.register_forward_hook(lambda module, inputs, output: output * 3)
    assert_matches_eager(conv, X)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_conversion_works_in_every_grad_mode(mode):
    with mode():
        assert_matches_eager(nn.Sequential(nn.Linear(6, 2), nn.ReLU(True)), floats(2, 3, 4, 6), max_batch_size=3)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_torch_are_left_as_they_were(fails):
    def forward(x, conv):
        return torch.from_numpy(conv(x).detach().cpu().numpy()).to(x.device) if fails else conv(x)

    def state():
        names = F.interpolate, F.batch_norm, torch.autocast.__init__, torch.is_grad_enabled()
        return names, torch.get_rng_state().tolist(), [sorted(vars(module)) for module in model.modules()], vars(x)

    model, x = as_module(Net(forward, conv=nn.Conv2d(3, 2, 1))), on_device(X.clone())
    before = state()
    refusal(model, x) if fails else torch2trt.torch2trt(model, [x], max_batch_size=4)
    assert state() == before
    assert model(x).device.type == DEVICE


def test_later_changes_to_the_weights_do_not_reach_the_converted_module():
    model, x = as_module(nn.Conv2d(3, 2, 1)), on_device(X)
    converted, want = convert(model, x), model(x)
    nn.init.zeros_(model.weight)
    assert_same(torch2trt.reference(converted)(x), want, 1e-5)
