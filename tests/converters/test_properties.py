"""Seeded arguments, on data that is full of ties, NaN, infinities and signed zeros. One engine takes many draws."""

import random
from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from cases import FLOAT_MAX
from support import HAS_GPU, ROUTES, assert_ranks_like_eager, assert_same, convert, needs_half, on_device, runner

SPECIAL = torch.tensor([nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, FLOAT_MAX, -FLOAT_MAX, 2.0**100, 1e-40, -2e-40, 1e-31])
DTYPES = [torch.float32, pytest.param(torch.float16, marks=needs_half), torch.int64]
SEEDS = range(1 if HAS_GPU else 3)
DRAWS = 8
BLENDS = ["linear", "trilinear", *["bilinear", "bicubic", "area"] * 3] * 2


def awkward(shape, dtype, share, pool=SPECIAL):
    if not dtype.is_floating_point:
        return torch.randint(-3, 3, shape) + 2**30 * torch.randint(-1, 2, shape) * (torch.rand(shape) < share)
    ordinary = torch.randn(shape).mul(4).round().div(4)
    return torch.where(torch.rand(shape) < share, pool[torch.randint(len(pool), shape)], ordinary).to(dtype)


def outcomes(draws, data, sample_share=0, **options):
    """`draws` are functions with the shapes of their inputs. Gives each one's inputs, our results and eager's."""

    def forward(*inputs):
        return [function(*tensors) for (function, *_), tensors in zip(draws, inputs)]

    def inputs(share):
        return on_device([[data(shape, share=share) for shape in shapes] for _, *shapes in draws])

    converted = runner(convert(forward, *inputs(sample_share), **options))
    for share in (0, 0.02, 0.3, 1):
        tensors = inputs(share)
        yield from zip(draws, tensors, converted(*tensors), forward(*tensors))


def assert_same_bits(got, want):
    assert_same(got, want, 0)
    for a, b in zip(*([y] if isinstance(y, torch.Tensor) else y for y in (got, want))):
        assert torch.equal(a.signbit() & (a == 0), b.signbit() & (b == 0))


def shape_and_dim(rng, lengths):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 6))]
    dim = rng.randrange(-len(shape), len(shape))
    shape[dim] = rng.choice(lengths)
    return shape, dim


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_best_and_its_index(dtype, seed, plugins):
    rng, draws = random.Random(seed), []
    for function in [torch.argmax, torch.argmin, torch.max, torch.min] * 2:
        shape, dim = shape_and_dim(rng, [1, 2, 7, 21, 24, 33, 300])
        is_flat = function in (torch.argmax, torch.argmin) and rng.random() < 0.25
        draws.append((partial(function, dim=None if is_flat else dim, keepdim=rng.random() < 0.5), shape))
    for _, _, got, want in outcomes(draws, partial(awkward, dtype=dtype), plugins=plugins):
        assert_same_bits(got, want)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_topk(dtype, seed, plugins):
    rng, draws = random.Random(seed), []
    for length in (1, 9, 70, 4500):
        shape, dim = shape_and_dim(rng, [length])
        for k in {1, rng.randint(0, min(length, 200))}:
            draws.append((partial(torch.topk, k=k, dim=dim, largest=rng.random() < 0.5), shape))
    for (function, _), (x,), got, want in outcomes(draws, partial(awkward, dtype=dtype), plugins=plugins):
        assert_same(got.values, want.values, 0)
        assert_ranks_like_eager(x, function.keywords["dim"], got.indices, want.values)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_stable_sort(dtype, seed, plugins):
    rng = random.Random(seed)
    forms = [shape_and_dim(rng, [length]) for length in (1, 2, 33, 200, 1500)] + [([3, rng.randint(4000, 9000)], 1)]
    draws = [(partial(torch.sort, dim=d, stable=True, descending=rng.random() < 0.5), shape) for shape, d in forms]
    for _, _, got, want in outcomes(draws, partial(awkward, dtype=dtype), plugins=plugins):
        assert_same_bits(got, want)


@pytest.mark.parametrize("seed", SEEDS)
def test_max_pooling_with_indices(seed):
    rng, draws = random.Random(seed), []
    for rank in (1, 2, 3):
        shape = [2, 2, *(rng.randint(7, 12) for _ in range(rank))]
        kernel, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
        window = {"kernel_size": kernel, "stride": stride, "dilation": dilation, "ceil_mode": rng.random() < 0.5}
        window["padding"] = [rng.randint(0, size // 2) for size in kernel]
        draws.append((partial(getattr(F, f"max_pool{rank}d"), **window, return_indices=True), shape))
        size = [rng.randint(1, 14) for _ in range(rank)]
        draws.append((partial(getattr(F, f"adaptive_max_pool{rank}d"), output_size=size, return_indices=True), shape))
    draws.append((partial(F.adaptive_max_pool2d, output_size=2, return_indices=True), [1, 2, 70, 90]))
    for _, _, got, want in outcomes(draws, partial(awkward, dtype=torch.float32)):
        assert_same_bits(got, want)


def resize_draw(rng, mode, may_antialias=True):
    rank = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode) or rng.randint(1, 3)
    while True:
        source, factors = [rng.randint(1, 20) for _ in range(rank)], [rng.randint(20, 300) / 100 for _ in range(rank)]
        target = [int(length * factor) for length, factor in zip(source, factors)]
        # At these three lengths the CPU has rules of its own.
        if all(b and (HAS_GPU or b not in (1, a, 2 * a)) for a, b in zip(source, target)):
            break
    by_factor = {"scale_factor": factors, "recompute_scale_factor": rng.random() < 0.3}
    options = rng.choice([{"size": target}, by_factor])
    if "linear" in mode or mode == "bicubic":
        options.update(align_corners=rng.random() < 0.4, antialias=rank == 2 and rng.random() < 0.4 and may_antialias)
    return partial(F.interpolate, mode=mode, **options), [2, 2, *source]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("resize", ROUTES)
def test_nearest_resizes(resize, seed):
    rng = random.Random(seed)
    draws = [resize_draw(rng, mode) for mode in ["nearest", "nearest-exact"] * DRAWS]
    for _, _, got, want in outcomes(draws, partial(awkward, dtype=torch.float32), resize=resize):
        assert_same_bits(got, want)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("resize", ROUTES)
def test_blended_resizes(resize, seed):
    """By default the route follows the sample, so that has NaN and infinities too."""
    rng = random.Random(seed)
    # The CPU rounds the ends of an antialiasing window otherwise, which shows where a NaN has a weight of 0.
    draws = [resize_draw(rng, mode, may_antialias=HAS_GPU) for mode in BLENDS]
    data = partial(awkward, dtype=torch.float32, pool=SPECIAL[:7])
    for _, _, got, want in outcomes(draws, data, sample_share=int(resize == "auto"), resize=resize):
        assert_same(got, want, 2e-5, relative=False)  # of values that range over 4 and more


@pytest.mark.parametrize("seed", SEEDS)
def test_blended_resizes_of_finite_values(seed):
    """These reach the resize layer."""
    rng = random.Random(seed)
    draws = [resize_draw(rng, mode) for mode in BLENDS]
    for _, _, got, want in outcomes(draws, partial(awkward, dtype=torch.float32, pool=SPECIAL[3:7])):
        assert_same(got, want, 2e-5, relative=False)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(padding, seed):
    """Coordinates are multiples of 1/4, so many fall on pixels and on the ties between them."""
    rng, draws = random.Random(seed), []
    for rank, mode in [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")]:
        for align in (False, True):
            function = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align)
            draws.append((function, [2, 2, *(rng.randint(1, 7) for _ in range(rank))], [2, *[5] * rank, rank]))

    def data(shape, share):
        is_grid = shape[1] == 5
        # Where a coordinate is not finite, the CPU has rules of its own.
        return awkward(shape, torch.float32, share / 4, SPECIAL[3:7] if is_grid and not HAS_GPU else SPECIAL[:7])

    with torch.backends.cudnn.flags(enabled=False):  # cuDNN's one form differs from torch's at such coordinates
        for _, _, got, want in outcomes(draws, data):
            assert_same(got, want, 2e-5, relative=False)


def test_nearest_sampling_a_hair_from_the_ties():
    def forward(x, grid):
        return [F.grid_sample(x, grid, "nearest", "border", align) for align in (False, True)]

    width = 37
    ties = torch.cat([torch.arange(width + 1) * 2 / width - 1, (torch.arange(width) * 2 + 1) / (width - 1) - 1])
    near = (ties[:, None] + torch.arange(-4, 5) * 2.0**-24).flatten()
    x, grid = on_device([torch.arange(float(width)).view(1, 1, 1, -1), torch.stack([near, near * 0], 1)[None, None]])
    assert_same(runner(convert(forward, x, grid))(x, grid), forward(x, grid), 0)
