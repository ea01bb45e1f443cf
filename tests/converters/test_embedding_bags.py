import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Net, assert_matches_eager, assert_points_at, convert, floats, needs_half, on_device, refusal, runner

IDS = torch.tensor([[0, 3, 3, 8], [8, 8, 8, 8], [5, 8, 1, 2]])  # with 8 as padding, the second bag is empty


def every_form(ids, scales, table):
    return [
        F.embedding_bag(ids, table, mode=mode, padding_idx=padding, per_sample_weights=weights)
        for mode, weights in (("sum", None), ("sum", scales), ("mean", None), ("max", None))
        for padding in (None, 8, -1)
    ]


def test_every_mode_matches_for_any_number_and_length_of_bags():
    shapes = {"min_shapes": [(1, 1)] * 2, "max_shapes": [(5, 6)] * 2}
    also = [[torch.randint(9, shape), floats(*shape)] for shape in ((1, 1), (5, 6))]
    model = Net(every_form, table=nn.Parameter(floats(9, 5)))
    assert_matches_eager(model, IDS, floats(3, 4), also=also, **shapes)


@needs_half
def test_a_table_in_half_gives_half():
    model = Net(every_form, table=nn.Parameter(floats(9, 5).half()))
    assert_matches_eager(model, IDS, floats(3, 4).half(), tolerance=4e-3)


def test_an_id_outside_the_table_fails_the_call():
    converted = runner(convert(nn.EmbeddingBag(9, 5), IDS))
    with pytest.raises(IndexError):
        converted(on_device(IDS + 1))


@pytest.mark.parametrize("are_inputs", [False, True])
def test_offsets_are_refused_by_name(are_inputs):
    def forward(ids, starts, table, fixed):
        return F.embedding_bag(ids, table, starts if are_inputs else fixed)

    starts = torch.arange(0, 12, 2)
    message = refusal(Net(forward, table=nn.Parameter(floats(9, 5)), fixed=starts), IDS.flatten(), starts)
    assert "its offsets are not supported" in message
    assert "padding_idx" in message
    assert_points_at(message, "F.embedding_bag")


def test_max_norm_is_refused_and_the_table_stays():
    model = nn.EmbeddingBag(9, 5, max_norm=0.1)
    before = model.weight.detach().clone()
    assert "embedding_renorm" in refusal(model, IDS)
    assert torch.equal(model.weight.cpu(), before)
