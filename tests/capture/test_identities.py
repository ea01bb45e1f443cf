"""A model may ask about the objects that it is given. Where the answer changes its result, each call is held to one."""

import pytest
import torch
from torch import nn

from support import as_module, assert_matches_eager, assert_points_at, assert_same, convert, floats, on_device, runner
from torch2trt._ir.signature import Signature
from torch2trt.trt_module import engine_of

A, B = floats(2, 5, 4).unbind()


def nearest(a, b):
    distances = torch.cdist(a, b)
    if a is b:
        distances = distances + torch.eye(len(a), device=a.device) * 1e9
    return distances.argmin(1)


@pytest.mark.parametrize("samples", [(A, B), (A, A), (A, B[:3])], ids=["two", "one twice", "of two shapes"])
def test_one_tensor_in_two_places_fails_the_call_if_the_model_can_tell(samples):
    run = runner(convert(nearest, *samples, min_shapes=[(5, 4), (2, 4)], max_shapes=[(5, 4), (9, 4)]))
    a = on_device(A)
    assert_same(run(a, a.clone()), nearest(a, a.clone()), 0)
    with pytest.raises(ValueError, match="input_1 is the same tensor as input_0") as caught:
        run(a, a)
    assert_points_at(str(caught.value), "torch.eye")


def test_the_demand_is_saved():
    signature = engine_of(convert(nearest, A, B)).signature
    assert Signature.from_dict(signature.to_dict()).needs_distinct == signature.needs_distinct != ""


def test_a_question_that_only_saves_work_asks_nothing_of_a_call():
    model, a = as_module(nn.MultiheadAttention(4, 2)), on_device(A)
    with torch.no_grad():
        assert_same(runner(convert(model, A, B, B.clone()))(a, a, a), model(a, a, a), 1e-5)


def test_inputs_that_are_indices_are_not_given_each_others_larger_values():
    table = on_device(floats(3, 4))
    assert_matches_eager(lambda ids, kinds: table[kinds] * ids[:, None], torch.tensor([70, 90]), torch.tensor([0, 2]))


def test_an_input_that_requires_a_gradient_fails_the_call_if_the_model_can_tell():
    run = runner(assert_matches_eager(lambda x: x * 2 if x.requires_grad else x + 1, A))
    with pytest.raises(ValueError, match="requires a gradient"):
        run(on_device(A).clone().requires_grad_())


def test_one_that_only_chooses_the_way_is_taken():
    converted = convert(lambda x: x.clone().relu_() if x.requires_grad else x.relu(), A)
    assert_same(runner(converted)(on_device(A).clone().requires_grad_()), on_device(A).relu(), 0)
