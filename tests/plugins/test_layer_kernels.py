"""The kernels for a network's layers, against float64: at odd sizes, in every tile, and on NaN and infinities."""

import itertools
import random
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from support import kernel_library, layer_library
from torch2trt._trt.plugins import layer_specification
from torch2trt._trt.plugins.settings import ACTIVATIONS, Attention, Depthwise, LayerNorm, Product
from torch2trt.plugins import _compile

pytestmark = pytest.mark.gpu
seeds = pytest.mark.parametrize("seed", range(4))
CASES = 30  # for each seed
HALF, FLOAT = torch.float16, torch.float32


@pytest.fixture
def kernels():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("these kernels need Ampere")
    return kernel_library.library("".join(map(str, torch.cuda.get_device_capability())))


def noise(*shape, dtype=HALF, scale=1):
    return torch.randn(shape, device="cuda").mul(scale).half().to(dtype)


def assert_right(kernels, settings, operands, rounding=2e-5):
    """To within a half result's last digit, and `rounding` for the sums."""
    wanted = layer_specification.results(settings, *operands)
    for tile in itertools.count(-1) if isinstance(settings, Product) else [-1]:
        results = [y.new_full(y.shape, 12345) for y in wanted]
        status = layer_library.launcher(kernels, settings, operands, results)(tile)
        if tile > 0 and status == layer_library.NO_SUCH_TILE:
            return
        if tile < 0 or status != layer_library.TILE_OF_THE_OTHER_KIND:
            assert status == 0
            for got, want in zip(results, wanted):
                tolerances = {"rtol": 1e-3 if got.dtype == HALF else 1e-5, "atol": rounding, "equal_nan": True}
                said = f"{settings} of {[tuple(x.shape) for x in operands]} in tile {tile}: "
                torch.testing.assert_close(got, want, **tolerances, msg=said.__add__)


def spoiled(x, pick, values=(nan, inf, -inf)):
    if pick.random() < 0.3:
        x.view(-1)[pick.randrange(x.numel())] = pick.choice(values)
    return x


def geometry(pick, horizontal=None):
    """The settings of a window and an activation, and an image that holds the window."""
    form, sizes = {"activation": pick.randrange(len(ACTIVATIONS)), "slope": 0.125}, [pick.randint(1, 3)]
    form["gain"] = pick.choice([1.0, 4.0])
    for axis, given in {"vertical": None, "horizontal": horizontal}.items():
        length, stride, dilation = given or (pick.choice([1, 1, 2, 3, 3, 7]), pick.randint(1, 3), pick.randint(1, 3))
        padding = pick.randint(0, 4)
        sizes.append(max(dilation * (length - 1) + 1 - 2 * padding, 1) + pick.choice([0, 1, 6, 21]))
        parts = {"length": length, "stride": stride, "padding": padding, "dilation": dilation}
        form.update({f"{axis}_{name}": number for name, number in parts.items()})
    return form, sizes


def with_an_ending(pick, form, sources, weights):
    bias, is_half = noise(len(weights), dtype=FLOAT), pick.random() < 0.6
    form = {**form, "gives_half": is_half, "gives_float": not is_half}
    if pick.random() < 0.4:
        return Product(**form), [*sources, weights, bias]
    *pixels, channels = layer_specification.results(Product(**form), *sources, weights, bias)[0].shape
    first = pick.choice([0, 16])
    shortcut = noise(*pixels, first + channels + pick.choice([0, 8]), dtype=pick.choice([HALF, FLOAT]))
    settings = Product(**form, has_shortcut=True, shortcut_channel=first, adds_last=pick.random() < 0.5)
    return settings, [*sources, shortcut, weights, bias]


@seeds
def test_convolutions_of_joined_and_sliced_sources(kernels, seed):
    pick = random.Random(seed)
    for _ in range(CASES):
        (form, pixels), counts = geometry(pick), pick.choices([8, 16, 24, 72], k=pick.choice([1, 1, 2, 3, 8]))
        first = pick.choice([0, 8]) if len(counts) == 1 else 0
        sources = [spoiled(noise(*pixels, count + 3 * first), pick) for count in counts]
        shape = pick.choice([8, 24, 64, 136, 264]), form["vertical_length"], form["horizontal_length"], sum(counts)
        weights = noise(*shape, scale=torch.Size(shape[1:]).numel() ** -0.5)
        form.update(channels=sum(counts), first_channel=first)
        assert_right(kernels, *with_an_ending(pick, form, sources, weights), rounding=1e-4)


@seeds
def test_first_layers(kernels, seed):
    pick = random.Random(seed)
    for _ in range(CASES):
        (form, (batch, *size)), channels = geometry(pick), pick.choice([1, 3, 3, 4, 13])
        x = spoiled(noise(batch, channels, *size, dtype=pick.choice([HALF, FLOAT])), pick)
        terms = channels * form["vertical_length"] * form["horizontal_length"]
        weights = F.pad(noise(pick.choice([8, 16, 72]), terms, scale=terms**-0.5), (0, -terms % 8))
        assert_right(kernels, *with_an_ending(pick, {**form, "channels": channels, "is_planar": True}, [x], weights))


@seeds
def test_linear_layers_and_transposed_convolutions(kernels, seed):
    pick = random.Random(seed)
    for _ in range(CASES):
        side, channels = pick.choice([1, 1, 2, 3]), pick.choice([8, 40, 256, 1032])
        rows = (2, 5, 7) if side > 1 else pick.choice([(), (1,), (127,), (3, 43), (2, 2, 2, 65)])
        weights = noise(side * side * pick.choice([8, 48, 136]), channels, scale=channels**-0.5)
        form = {"channels": channels, "enlargement": side, "activation": pick.randrange(len(ACTIVATIONS))}
        assert_right(kernels, *with_an_ending(pick, form, [noise(*rows, channels)], weights))


def test_the_tiles_include_hoppers_on_that_gpu(kernels):
    if _compile.cuda_major(_compile.find_nvcc()) < 13:
        pytest.skip("this nvcc may be too old for them")
    assert kernels.multiplies_on_hopper() == (torch.cuda.get_device_capability() == (9, 0))


def test_a_sum_may_pass_halfs_range_on_its_way(kernels):
    x = torch.tensor([60000.0, -60000.0], device="cuda").repeat_interleave(512).half()[None]
    weights, bias = torch.ones(8, 1024, device="cuda").half(), torch.ones(8, device="cuda")
    assert_right(kernels, Product(channels=1024), [x, weights, bias * 0], rounding=0)


@seeds
def test_depthwise_convolutions(kernels, seed):
    pick = random.Random(seed)
    for _ in range(CASES):
        form, pixels = geometry(pick, (pick.choice([3, 5, 7]), *pick.choice([(1, 1), (1, 2), (1, 5), (2, 1)])))
        channels = pick.choice([8, 24, 136])
        weights = noise(form["vertical_length"], form["horizontal_length"], channels, scale=0.3)
        operands = [spoiled(noise(*pixels, channels), pick), weights, noise(channels, dtype=FLOAT)]
        assert_right(kernels, Depthwise(**form), operands)


@seeds
def test_layer_norms(kernels, seed):
    pick = random.Random(seed)
    for _ in range(CASES):
        channels = pick.choice([8, 24, 32, 96, 128, 136, 768, 1024, 1032, 4096])
        x = noise(pick.choice([1, 3, 130]), channels, dtype=pick.choice([HALF, FLOAT])) + pick.choice([0, 3000])
        x[1:2] = 0.7
        outputs = dict(zip(("gives_half", "gives_float"), pick.choice([(1, 0), (0, 1), (1, 1)])))
        operands = [spoiled(x, pick), *noise(2, channels, dtype=FLOAT)]
        assert_right(kernels, LayerNorm(**outputs, epsilon=pick.choice([1e-5, 1e-12])), operands)


@seeds
def test_attention(kernels, seed):
    pick = random.Random(seed)
    for _ in range(CASES):
        batch, heads, (queries, keys) = pick.randint(1, 3), pick.randint(1, 3), pick.choices([1, 9, 64, 65, 197], k=2)
        depth, value_depth = pick.choices([8, 32, 40, 64, 128], k=2)
        firsts, sizes = pick.choices([0, 24], k=3), [(queries, depth), (keys, depth), (keys, value_depth)]
        operands = [noise(batch, tokens, heads * own + 2 * first) for (tokens, own), first in zip(sizes, firsts)]
        if hidden := pick.choice([None, -inf, torch.finfo(FLOAT).min]):
            bias = noise(
                *(pick.choice([1, length]) for length in (batch, heads, queries)),
                pick.choice([1, keys, keys]),
                dtype=FLOAT,
            )
            bias[torch.rand_like(bias) < 0.5], bias[0, 0, 0, : pick.choice([70, keys])] = hidden, hidden
            operands.append(bias)
        names = "query_channel", "key_channel", "value_channel"
        form = {"heads": heads, "depth": depth, "value_depth": value_depth, **dict(zip(names, firsts))}
        settings = Attention(**form, scale=pick.choice([0.5, 2]) / depth**0.5, zeroes_empty_rows=pick.random() < 0.5)
        spoiled(operands[pick.randrange(2)], pick, [nan])
        # The weights are rounded to half, as in eager.
        assert_right(kernels, settings, operands, rounding=2**-11 * float(operands[2].abs().max()))
