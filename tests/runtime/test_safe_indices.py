"""A call whose indices are seen to be in range does not wait for its engine, and any other is still checked."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, convert, floats, on_device, runner
from torch2trt._ir.ports import axis_lengths
from torch2trt._ir.signature import Signature
from torch2trt._runtime.input_rules import rules_for
from torch2trt.trt_module import engine_of

TABLE, TOKENS = floats(10, 4), torch.tensor([[0, 9, 3], [5, 1, 2]])
RANGE = {"min_shapes": [(1, 3), (1, 3)], "max_shapes": [(4, 3), (4, 3)]}


def looked_up(tokens):
    return F.embedding(tokens, TABLE.to(tokens.device))


def masked(tokens, mask):
    return looked_up(tokens), mask[torch.arange(tokens.shape[0], device=mask.device)]


def signature_of(converted):
    return engine_of(converted).signature


@pytest.fixture(scope="module")
def encoder():
    return convert(masked, TOKENS, TOKENS.float(), **RANGE)


@pytest.mark.parametrize(
    ("model", "span"),
    [
        (lambda x, n: (x[n], x[:, n]), (-10, 9)),
        (lambda x, n: (x[n], F.embedding(n, x.t())), (0, 9)),
        (lambda x, n: (F.embedding(n, x), x[:, n]), (0, 9)),
    ],
)
def test_an_input_has_the_span_that_all_its_uses_take(model, span):
    assert signature_of(convert(model, floats(10, 12), TOKENS)).safe_indices.spans == {"input_1": span}


@pytest.mark.parametrize(
    "model",
    [
        lambda x, n: x[n + 1],
        lambda x, n: (x[n], x[x[0].long().abs() * 2]),
        lambda x, n: (x[n], 7 // (n + 1)),
    ],
    ids=["computed", "beside a computed one", "beside another kind of check"],
)
def test_other_checks_are_left_to_the_engine(model):
    signature = signature_of(convert(model, floats(12, 4).clamp(-1, 1), TOKENS))
    assert signature.index_sites and signature.safe_indices is None


def test_a_dynamic_axis_gives_no_span():
    shapes = {"min_shapes": [(10, 4), (2, 3)], "max_shapes": [(20, 4), (2, 3)]}
    assert signature_of(convert(lambda x, n: x[n], TABLE, TOKENS, **shapes)).safe_indices is None


def test_it_is_saved_and_an_earlier_checkpoint_has_none(encoder):
    saved = signature_of(encoder).to_dict()
    assert Signature.from_dict(saved).safe_indices == signature_of(encoder).safe_indices is not None
    del saved["safe_indices"]
    assert Signature.from_dict(saved).safe_indices is None


def test_it_holds_exactly_where_eager_does_not_raise(encoder):
    signature, draw = signature_of(encoder), random.Random(0)
    least, most = rules_for(signature, {"input_0": torch.int32, "input_1": torch.float32}, True)[0].span
    for rows, masks, token in itertools.product((1, 2, 4), (1, 2, 4), (-1, 0, 9, 10)):
        tokens, mask = torch.zeros(rows, 3, dtype=torch.int64), floats(masks, 3)
        tokens[draw.randrange(rows), draw.randrange(3)] = token
        fits = signature.safe_indices.hold_at(axis_lengths(signature.inputs, [tokens.shape, mask.shape]))
        if fits and least <= token <= most:
            assert_same(runner(encoder)(*on_device([tokens, mask])), on_device(masked(tokens, mask)), 0)
            continue
        with pytest.raises(IndexError):
            masked(tokens, mask)
        with pytest.raises(IndexError, match="out of range"):
            runner(encoder)(*on_device([tokens, mask]))


@pytest.mark.parametrize("check_int64", [False, True])
def test_only_an_input_with_a_rule_to_break_is_waited_for(check_int64):
    signature = signature_of(convert(lambda n, other: (looked_up(n), other > 0), TOKENS, TOKENS.clone()))
    rules = rules_for(signature, {"input_0": torch.int32, "input_1": torch.int32}, check_int64)
    assert [(rule.is_narrowed, rule.can_be_broken) for rule in rules.values()] == [(True, True), (True, check_int64)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("check_int64", [False, True])
def test_replayed_calls_take_negative_indices_and_refuse_wrong_ones(dtype, check_int64):
    x, n = TABLE.cuda(), TOKENS.to("cuda", dtype)
    converted = convert(lambda x, n: x[n], x, n)
    converted.check_int64 = check_int64
    for value in [3, 9, 10, -1, -10, -11] * 6:
        n[1, 2] = value
        if -10 <= value < 10:
            assert_same(converted(x, n), x[n], 0)
        else:
            with pytest.raises(IndexError, match="out of range"):
                converted(x, n)


@pytest.mark.gpu
@pytest.mark.parametrize("are_negative", [False, True])
def test_a_call_with_valid_indices_does_not_wait_for_its_engine(encoder, monkeypatch, are_negative):
    inputs = (TOKENS.cuda() - 10, TABLE.cuda()) if are_negative else (TOKENS.cuda(), TOKENS.float().cuda())
    converted = convert(lambda n, x: x[n], *inputs) if are_negative else encoder
    converted(*inputs)
    enqueue = converted._executor._context.enqueue
    monkeypatch.setattr(converted, "cuda_graphs", False)
    monkeypatch.setattr(converted._executor._context, "enqueue", lambda *a: [enqueue(*a), torch.cuda._sleep(10**9)])
    converted(*inputs)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
