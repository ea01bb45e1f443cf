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
    assert_points_at(str(caught.value), "torch.eye" if len(samples[1]) == len(A) else "a is b")


HIDDEN = {
    "two of three": (lambda q, k, v: q * 2 if q is k and k is not v else q + k + v, {}),
    "for other values": (lambda q, k, v: (q + v).clamp(max=50) if q is k else q + v, {}),
    "behind a branch": (lambda q, k, v: (q if q is k else q + k) if v.sum() > 100 else q - k, {}),
    "at other shapes": (
        lambda q, k, v: v if q is k else v + q.sum() + k.sum(),
        {"min_shapes": [(2, 4), (3, 4), (5, 4)], "max_shapes": [(3, 4), (5, 4), (5, 4)]},
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_so_it_does_where_the_question_is_harder_to_reach(name):
    model, shapes = HIDDEN[name]
    run = runner(convert(model, A[:2] if shapes else A, B, B + 1, **shapes))
    a = on_device(A[:3] if shapes else A)
    with pytest.raises(ValueError, match="the same tensor"):
        run(a, a, on_device(B + 100))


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


@pytest.mark.parametrize(
    "test",
    [
        lambda a, b: getattr(a, "requires_grad", False),
        lambda a, b: a.requires_grad and not b.requires_grad,
        lambda a, b: b.sum() > 100 and a.requires_grad,
    ],
)
def test_an_input_that_requires_a_gradient_fails_the_call_if_the_model_can_tell(test):
    run = runner(assert_matches_eager(lambda a, b: a * 2 if test(a, b) else a + b, A, B))
    with pytest.raises(ValueError, match="input_0 requires a gradient"):
        run(on_device(A).clone().requires_grad_(), on_device(B + 100))


def test_one_that_only_chooses_the_way_is_taken():
    converted = convert(lambda x: x.clone().relu_() if x.requires_grad else x.relu(), A)
    assert_same(runner(converted)(on_device(A).clone().requires_grad_()), on_device(A).relu(), 0)
