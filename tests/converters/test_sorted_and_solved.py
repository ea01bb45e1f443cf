"""What the table of cases cannot hold: calls that must fail, and inputs that cannot be all ones."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import (
    Net,
    as_module,
    assert_points_at,
    assert_same,
    convert,
    floats,
    on_device,
    refusal,
    runner,
)
from torch2trt._numerics import Rounding
from torch2trt._numerics.noise import Noisy

SINGULAR = torch.tensor([[[1.0, 2, 3], [4, 5, 6], [7, 8, 9]], [[0.3, 0.7, 0.1], [0.9, 0.2, 0.4], [0.3, 0.7, 0.1]]])
REGULAR = torch.tensor([[[0.0, 1, 0], [0, 0, 1], [1, 0, 0]], [[1e-12, 1, 0], [1, 1, 0], [0, 0, -1e-9]]])


def assert_matches(model, *calls, **options):
    model = as_module(model)
    run = runner(convert(model, *calls[0], **options))
    for arguments in on_device(calls):
        assert_same(run(*arguments), model(*arguments), 1e-5)
    return run


def test_a_shift_beyond_int32_is_exact_or_fails(without_int64):
    run = assert_matches(lambda x, n: x << n, [torch.tensor([3, 0, 1]), torch.tensor([29, 50, 64])])
    for count in (30, 40):
        with pytest.raises(OverflowError):
            run(*on_device([torch.tensor([3, 0, 1]), torch.full((3,), count)]))


@pytest.mark.parametrize("solve", [lambda a: a.inverse() @ a[0], lambda a: torch.linalg.solve(a, a[0, 0])])
def test_a_singular_matrix_fails_the_call(solve):
    run = assert_matches(solve, [floats(2, 3, 3) + 7 * torch.eye(3)], [REGULAR])
    for matrix in (*SINGULAR, torch.zeros(3, 3)):
        with pytest.raises(ValueError, match="singular") as caught:
            run(on_device(torch.stack([torch.eye(3), matrix])))
        assert_points_at(str(caught.value), "a.inverse()")


def test_the_forms_that_do_not_raise_report_a_singular_matrix():
    run = assert_matches(lambda a: (torch.linalg.inv_ex(a).info, a.det()), [REGULAR])
    assert [y.tolist() for y in run(on_device(SINGULAR))] == [[3, 3], [0, 0]]


def test_the_logarithm_of_a_determinant_is_eagers_or_fails_where_rounding_decides_it():
    without_a_row, without_a_column = (REGULAR[0].index_fill(axis, torch.tensor(1), 0) for axis in (0, 1))
    zeros = torch.stack([without_a_row, without_a_column])
    run = assert_matches(lambda a: (a.slogdet(), a.logdet()), [REGULAR], [zeros], [zeros * 0])
    for matrix in (*SINGULAR, torch.tensor([[1, 1, 0], [1, 1 + 2**-23, 0], [0, 0, 1]])):
        with pytest.raises(ValueError, match="singular") as caught:
            run(on_device(torch.stack([torch.eye(3), matrix])))
        assert_points_at(str(caught.value), "a.slogdet()")


def test_only_the_matrices_that_a_mask_picks_must_be_regular():
    assert_matches(lambda a: a[a[:, 2, 0] > 0.5].inverse(), [REGULAR], [torch.stack([SINGULAR[1], REGULAR[0]])])


@pytest.mark.parametrize("most", [(4, 31, 37), (4, 40, 40)])
def test_the_variance_of_a_blank_frame_is_exactly_zero(most):
    x = floats(4, 31, 37)
    blank = torch.tensor([0.7, 0.1, 179 / 255, 1e4 / 3])[:, None, None].expand_as(x).contiguous()
    run = assert_matches(lambda x: (x.std((1, 2)) > 0, torch.var_mean(x, 2)), [x], max_shapes=[most])
    varies, (variance, mean) = run(on_device(blank))
    assert not varies.any() and not variance.any() and torch.equal(mean.cpu(), blank[..., 0])


def test_an_outlier_in_the_first_place_spoils_no_mean_or_variance():
    x = floats(4096).sigmoid() / 100
    spiked = torch.cat([torch.tensor([65535.0, -65535.0]), x[2:]])
    model = lambda x: (torch.var_mean(x[1:]), x.std(), (x > 1).double().mean() * 1e4)  # noqa: E731
    assert_matches(model, [spiked], [x])


@pytest.mark.parametrize("channels", [8, 1])
@pytest.mark.parametrize("fp16_mode", [False, True])
def test_a_divided_convolution_does_not_end_the_process(channels, fp16_mode):
    model = as_module(Net(lambda x, layer: F.hardsigmoid(layer(x) / 3), layer=nn.Conv2d(8, channels, 1)))
    x = on_device(floats(1, 8, 4, 4))
    converted = convert(model, x, max_shapes=[(1, 8, 6, 6)], fp16_mode=fp16_mode)
    assert_same(runner(converted)(x), model(x), 2e-3)


def test_a_mean_in_float64_keeps_an_infinity_in_the_first_place():
    x = torch.tensor([[math.inf, 1], [-math.inf, 1], [math.nan, 1], [math.inf, -math.inf], [2, 1]])
    assert_matches(lambda x: x.double().mean(1), [x])


def test_a_large_matrix_is_refused():
    assert_points_at(refusal(lambda a: a.det(), floats(17, 17)), "a.det()")


def test_a_value_beyond_the_bins_fails_the_call():
    run = assert_matches(lambda x: x.bincount(minlength=4), [torch.tensor([0, 3, 3])])
    for label in (-1, 4):
        with pytest.raises(ValueError, match="minlength"):
            run(on_device(torch.tensor([0, label, 1])))


def test_many_values_are_counted_by_sorting(monkeypatch):
    monkeypatch.setattr("torch2trt.converters.selection.searching._MOST_PAIRS", 10)
    assert_matches(lambda x: x.bincount(minlength=9), *([torch.randint(most, (30,))] for most in (9, 3)))


def test_rows_that_a_mask_picks():
    def forward(x, labels):
        rows, kept = x[x[:, 0] > 0], labels[x[:, 0] > 0]
        counted = (
            kept.unique(return_inverse=True, return_counts=True),
            kept.bincount(),
            x.new_zeros(6).index_add(0, kept, rows[:, 1]),
        )
        return counted, rows.median(1).values, rows.cummax(0), torch.bucketize(rows, x[0].sort().values), kept << 2

    x, labels = floats(9, 3), torch.tensor([5, 1, 1, 4, 0, 5, 5, 2, 1])
    assert_matches(forward, [x, labels], [x.abs(), labels], [-x.abs(), labels])


@pytest.mark.parametrize("bins", [0, 6])
def test_a_weighted_count_of_no_rows_fails_the_call(bins):
    def weighed(x, labels):
        return labels[x > 0].bincount(x[x > 0], bins)

    x, labels = torch.tensor([0.5, -1, 2, 3]), torch.tensor([5, 1, 1, 5])
    run = assert_matches(weighed, [x, labels], [-x, labels])
    with pytest.raises(ValueError, match="another dtype") as caught:
        run(*on_device([x * 0, labels]))
    assert_points_at(str(caught.value), "bincount(x[x > 0]")


def test_a_model_may_skip_a_weighted_count_of_no_rows():
    def guarded(x, labels):
        is_kept = x > 0
        return labels[is_kept].bincount(x[is_kept], 6) if len(x[is_kept]) else x.new_zeros(6)

    x, labels = torch.tensor([0.5, -1, 2, 3]), torch.tensor([5, 1, 1, 5])
    assert_matches(guarded, [x, labels], [x * 0, labels])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_ranks_among_the_rows_that_a_mask_picks(dtype):
    def forward(x, mask):
        rows = x[mask]
        return rows.median(), rows.median(0), rows.nanmedian(0, keepdim=True).values, rows.kthvalue(1, 0).values

    x = torch.randperm(18).view(6, 3).to(dtype)
    x[1, 1] = math.nan if dtype.is_floating_point else -4
    masks = torch.tensor([[1, 1, 0, 1, 1, 1], [1, 0, 1, 1, 0, 1], [0, 1, 0, 0, 0, 0], [0] * 6]).bool()
    run = assert_matches(forward, *([x, mask] for mask in masks[:3]))
    with pytest.raises(ValueError, match="too few rows"):
        run(*on_device([x, masks[3]]))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="older torch predicts another shape for it")
def test_a_number_among_any_number_of_values():
    calls = ([torch.arange(count)] for count in (5, 1, 40))
    shapes = {"min_shapes": [(1,)], "max_shapes": [(40,)]}
    assert_matches(lambda x: (torch.isin(2, x), torch.isin(2.5, x, invert=True)), *calls, **shapes)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch takes only a plain number for these")
def test_a_count_as_the_number_of_bins_or_as_a_rank():
    def forward(x, more):
        values, labels = x.unique(return_inverse=True)
        return (labels + more).bincount(minlength=len(values)), values.kthvalue(len(values)).values

    x, none = torch.tensor([7, 2, 7, 9]), torch.tensor(0)
    run = assert_matches(forward, [x, none], [x * 0, none])
    with pytest.raises(ValueError, match="minlength"):
        run(*on_device([x, none + 1]))


def test_a_sample_beyond_the_bins_is_told_what_to_pass():
    assert "Pass a minlength above" in refusal(lambda x: x.bincount(), torch.tensor([0, 5000]))


def test_the_comparison_lets_any_of_equal_medians_give_its_index():
    x, seen = torch.tensor([[1, 1, 0, 1, 2]]), set()
    for seed in range(20):
        with Noisy(Rounding("float32"), seed, 1.0):
            index = x.median(1).indices
        seen.add(int(index))
    assert seen == {0, 1, 3}
