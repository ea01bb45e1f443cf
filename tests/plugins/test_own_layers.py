"""Which half-precision layers go to our kernels, what is fused into them, and that the results stay eager's."""

import random
from dataclasses import replace
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import HAS_GPU, Net, as_module, assert_same, convert, layer_types, needs_half, on_device, runner
from support.in_a_plugins_place import placeholders
from support.ranges import assert_near_eager
from torch2trt._build import probes
from torch2trt._driver import precautions
from torch2trt._ir.graph import Node, Value, call_op
from torch2trt._ir.ops import zeroes_masked_rows
from torch2trt._lower import net as lowering
from torch2trt._trt import quirks
from torch2trt._trt.plugins import library
from torch2trt._trt.plugins.layer_specification import results_of_the_plugin
from torch2trt._trt.plugins.settings import ACTIVATIONS, Attention, Depthwise, Layer, LayerNorm, Product
from torch2trt.converters import plugin_routes
from torch2trt.converters.own_layers import choice
from torch2trt.converters.own_layers.trail import Channels, trail

aten = torch.ops.aten
TOLERANCE = 6e-3  # a few roundings to half, of values near 1
PRODUCTS = {"CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY"}


@pytest.fixture
def added(monkeypatch):
    """The settings of the last network's layers, as on TensorRT 8."""
    made, add_plugin = {}, lowering.Net.plugin if HAS_GPU else stand_in_for_the_plugins(monkeypatch)
    if not plugin_routes.runs_here(Layer):
        pytest.skip("these kernels need Ampere")

    def plugin(net, settings, *arguments, **keywords):
        if made.get("net") is not net:
            made["net"], settings_of_the_last[:] = net, []
        settings_of_the_last.append(settings)
        return add_plugin(net, settings, *arguments, **keywords)

    settings_of_the_last = []
    monkeypatch.setattr(lowering.Net, "plugin", plugin)
    monkeypatch.setattr(quirks, "LEAVES_TIME_IN_HALF_LAYERS", True)
    return settings_of_the_last


def stand_in_for_the_plugins(monkeypatch):
    add, are_possible = placeholders(monkeypatch), choice.are_possible

    def plugin(net, settings, x, sizes=(), others=(), shape=None):
        assert net.uses_half
        net.own_plugin_layers += 1

        def result(number, dtype):
            return add(net, [x, *others], shape, dtype, lambda *xs: results_of_the_plugin(settings, *xs)[number])

        dtypes = [torch.float16] * settings.gives_half + [torch.float32] * settings.gives_float
        return [result(*each) for each in enumerate(dtypes)]

    def obstacle(env, kind, work):
        is_worth_it = env.options.plugins or not plugin_routes._is_small(env, work)
        return None if issubclass(kind, Layer) and env.options.plugins is not False and is_worth_it else "unwanted"

    monkeypatch.setattr(library, "check_obtainable", lambda: None)
    monkeypatch.setattr(plugin_routes, "obstacle", obstacle)
    monkeypatch.setattr(plugin_routes, "runs_here", lambda kind: True)
    monkeypatch.setattr(choice, "are_possible", lambda env: are_possible(replace(env, is_for_this_gpu=True)))
    monkeypatch.setattr(choice, "_multiprocessors", lambda: 8)
    return plugin


def matching(model, *inputs, also=(), **options):
    model = as_module(model)
    converted = convert(model, *inputs, **{"fp16_mode": True, "plugins": True, "widen_sums": False, **options})
    for arguments in on_device([inputs, *also]):
        with torch.no_grad():
            assert_same(runner(converted)(*arguments), model(*arguments), TOLERANCE)
    return converted


def kinds(added):
    return [type(settings) for settings in added]


def permutes(converted):
    layers = zip(layer_types(converted), torch2trt._trt.layers_of(converted.network))
    return sum(kind == "SHUFFLE" and ("permute" in layer.name or "transpose" in layer.name) for kind, layer in layers)


def conv(before=16, after=16, size=3, **options):
    return nn.Conv2d(before, after, size, **{"padding": size // 2, **options})


def norm(channels=16):
    layer = nn.LayerNorm(channels)
    nn.init.normal_(layer.weight, 1, 0.1), nn.init.normal_(layer.bias, 0, 0.1)
    return layer


def linears(*names):
    return {name: nn.Linear(16, 16) for name in names}


def by_heads(x):
    return x.unflatten(2, (2, 8)).transpose(1, 2)


def attended(*arguments, **keywords):
    return F.scaled_dot_product_attention(*arguments, **keywords).transpose(1, 2).flatten(2)


class Convolutional(nn.Module):
    """A stem, and a block each after ResNet, YOLO, MobileNet and U-Net."""

    def __init__(self):
        super().__init__()
        self.stem, self.main, self.skip = conv(3, 16, stride=2), conv(), conv(size=1)
        self.split, self.inner, self.join = conv(16, 32, 1), conv(), conv(48, 16, 1)
        self.depthwise, self.up = conv(size=5, padding=4, dilation=2, groups=16), nn.ConvTranspose2d(16, 8, 2, 2)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (self.main(x) + self.skip(x)).relu()
        a, b = F.silu(self.split(x)).chunk(2, 1)
        x = self.join(torch.cat([a, b, b + F.silu(self.inner(b))], 1))
        return self.up(F.hardswish(self.depthwise(x)))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=needs_half)], ids=str)
def test_a_convolutional_network_is_one_kernel_for_each_convolution(added, dtype):
    shapes = {"min_shapes": [(1, 3, 1, 1)], "max_shapes": [(3, 3, 40, 40)]} if dtype == torch.float32 else {}
    also = [[torch.randn(shape)] for (shape,) in shapes.values()]
    converted = matching(Convolutional().to(dtype), torch.randn(2, 3, 13, 18).to(dtype), also=also, **shapes)
    assert kinds(added) == [Product] * 6 + [Depthwise, Product]
    assert (PRODUCTS | {"ACTIVATION"}).isdisjoint(layer_types(converted))
    stem, _, main, _, inner, join, _, up = added
    assert stem.is_planar and main.has_shortcut and not main.adds_last and up.enlargement == 2
    assert (inner.first_channel, inner.shortcut_channel, inner.adds_last, join.inputs) == (16, 16, True, 3)


def test_every_activation_is_fused(added):
    functions = [torch.clone, F.relu, F.relu6, nn.LeakyReLU(0.2), torch.sigmoid, F.silu, F.hardsigmoid, F.hardswish]
    functions += [F.gelu, nn.GELU("tanh")]
    model = Net(lambda x, layer: [function(layer(x)) for function in functions], layer=nn.Linear(16, 16))
    matching(model, torch.randn(5, 16) * 3)
    assert [settings.activation for settings in added] == list(range(len(ACTIVATIONS)))


@pytest.mark.parametrize("curve", [nn.Sigmoid, nn.SiLU, nn.Hardsigmoid, nn.Hardswish, nn.GELU, lambda: nn.GELU("tanh")])
def test_a_scaled_curve_is_fused(curve, added):
    model = nn.Sequential(nn.Linear(2048, 8), curve(), nn.Linear(8, 8))
    model[0].weight.data = torch.randn(8, 2048, generator=torch.Generator().manual_seed(1)).sign() * 6
    x = torch.randn(5, 2048) / 200
    converted = matching(model, x)
    assert [settings.gain > 1 for settings in added] == [True, False]
    assert_near_eager(converted, model, model[0].weight.detach()[:5])


def test_nothing_is_fused_into_a_result_that_has_another_use(added):
    def forward(x, a, b, c, d):
        first, second, third = a(x), b(x).relu(), c(x)
        return first, first.relu(), second + second, third.t().relu(), third + first, torch.add(d(x), first, alpha=2)

    matching(Net(forward, **linears(*"abcd")), torch.randn(16, 16))
    assert [(bool(each.activation), each.has_shortcut) for each in added] == [(0, 0), (1, 0), (0, 0), (0, 0)]


def test_a_shortcut_or_a_bias_follows_the_channels(added):
    def forward(x, a, b, c, d, e, shift):
        return a(x).t() + b(x), c(x) + shift, d(x) + shift[:, None], e(x).t() + shift[:, None]

    matching(Net(forward, **linears(*"abcde"), shift=nn.Parameter(torch.randn(16))), torch.randn(16, 16))
    assert sum(settings.has_shortcut for settings in added) == 1


def test_a_block_with_one_product_for_queries_keys_and_values(added):
    def forward(x, before, qkv, out, between, up, down):
        x = x + out(attended(*qkv(before(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()))
        return x + down(F.gelu(up(between(x))))

    model = Net(forward, before=norm(), between=norm(), qkv=nn.Linear(16, 48), **linears("out", "up", "down"))
    converted = matching(model, torch.randn(2, 70, 16))
    assert kinds(added) == [LayerNorm, Product, Attention, Product, LayerNorm, Product, Product]
    assert (added[2].query_channel, added[2].key_channel, added[2].value_channel) == (0, 16, 32)
    assert added[3].gives_float and not added[0].gives_float  # the residual stream keeps float32's digits
    assert permutes(converted) == 0 and "ELEMENTWISE" not in layer_types(converted)


def test_a_masked_block_with_dynamic_shapes(added):
    def forward(x, mask, first, q, k, v, out, last):
        x = first(x)
        return last(out(attended(*(by_heads(layer(x)) for layer in (q, k, v)), mask[:, None, None] > 0)) + x)

    def inputs(batch, tokens):
        return torch.randn(batch, tokens, 16), (torch.arange(tokens) <= torch.randint(tokens, (batch, 1))).int()

    model = Net(forward, first=norm(), last=norm(), **linears(*"qkv", "out"))
    shapes = {"min_shapes": [(1, 1, 16), (1, 1)], "max_shapes": [(3, 130, 16), (3, 130)]}
    converted = matching(model, *inputs(2, 9), also=[inputs(1, 1), inputs(3, 130)], **shapes)
    # Where a masked row gives NaN, the next product's operand is checked, so it stays with TensorRT.
    assert kinds(added) == [LayerNorm, Product, Attention, *[Product] * zeroes_masked_rows(), LayerNorm]
    assert added[0].gives_half and added[0].gives_float
    assert permutes(converted) == (0 if zeroes_masked_rows() else 2)


def test_tokens_and_pixels_share_their_memory(added):
    def forward(x, patches, first, reduce, q, k, v, mix, last):
        def as_image(tokens):
            return tokens.transpose(1, 2).unflatten(2, (4, 6))

        x = first(patches(x).flatten(2).transpose(1, 2))
        few = reduce(as_image(x)).flatten(2).transpose(1, 2)
        x = attended(by_heads(q(x)), by_heads(k(few)), by_heads(v(few)))
        return last(F.gelu(mix(as_image(x)).flatten(2).transpose(1, 2)))

    convolutions = {"patches": conv(3, 16, 7, stride=4), "reduce": nn.Conv2d(16, 16, 2, 2), "mix": conv(groups=16)}
    converted = matching(
        Net(forward, first=norm(), **convolutions, **linears(*"qkv", "last")), torch.randn(2, 3, 16, 24)
    )
    assert kinds(added) == [Product, LayerNorm, Product, Product, Product, Attention, Depthwise, Product]
    assert permutes(converted) == 0


def test_tokens_become_an_image_for_tensorrt_with_no_permute(added):
    def forward(x, a, b, c):
        images = [layer(x).transpose(1, 2).unflatten(2, (4, 6)) for layer in (a, b)]
        return F.max_pool2d(images[0].relu(), 2), images[1] + images[0].flip(2), c(x)[:, None]

    shapes = {"min_shapes": [(1, 24, 16)], "max_shapes": [(3, 24, 16)]}
    converted = matching(
        Net(forward, **linears(*"abc")), torch.randn(2, 24, 16), also=[[torch.randn(3, 24, 16)]], **shapes
    )
    assert sorted(settings.gives_image for settings in added) == [False, True, True] and permutes(converted) == 0


def test_attention_on_the_models_inputs_with_each_kind_of_mask(added):
    def forward(q, k, v, bias):
        options = [{"is_causal": True}, {"attn_mask": bias}, {"attn_mask": bias[:1], "scale": 0.1}]
        return [F.scaled_dot_product_attention(q, k, v, **each) for each in options]

    bias = torch.randn(5, 7).index_fill(1, torch.tensor([2]), -inf)
    matching(forward, torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 24), bias)
    assert kinds(added) == [Attention] * 3


@pytest.mark.parametrize("kind", [Product, Depthwise, LayerNorm, Attention])
def test_the_probes(added, kind):
    if HAS_GPU:
        library.load([kind.name])
    assert probes.holds(plugin_routes.assumption(kind, "of this library"), HAS_GPU)
    assert set(kinds(added)) == {kind}


def test_nan_passes_with_no_further_work(added):
    x = torch.randn(1, 3, 12, 12)
    x[0, 1, 2, 3] = nan
    matching(nn.Sequential(conv(3), nn.ReLU(), conv(groups=16), nn.ReLU6(), conv()), x)
    assert kinds(added) == [Product, Depthwise, Product]


def test_a_first_layer_that_reads_float32_still_has_its_input_checked(added):
    converted = matching(conv(3), torch.randn(1, 3, 8, 8))
    with pytest.raises(OverflowError, match="input_0"):
        runner(converted)(on_device(torch.full((1, 3, 8, 8), 1e6)))


def test_layers_of_other_forms_stay_with_tensorrt(added):
    layers = conv(16, 12), conv(12, 16), conv(groups=2), conv(size=1, groups=16), nn.ConvTranspose2d(16, 16, 3, 2)
    converted = matching(nn.Sequential(conv(), *layers, conv(), nn.ReLU()), torch.randn(1, 16, 6, 6))
    assert kinds(added) == [Product] * 2
    assert sum(kind in PRODUCTS for kind in layer_types(converted)) == len(layers)


def test_a_part_whose_start_is_dynamic_is_cut_out(added):
    def forward(x, like, a, b):
        return b(a(x).split([like.shape[0], 16 - like.shape[0], 16], 1)[2])

    shapes = {"min_shapes": [(3, 16), (2,)], "max_shapes": [(3, 16), (8,)]}
    matching(Net(forward, a=nn.Linear(16, 32), **linears("b")), torch.randn(3, 16), torch.randn(4), **shapes)
    assert kinds(added) == [Product] * 2


@needs_half
def test_weights_may_start_anywhere_in_a_flat_parameter(added):
    model = Net(lambda x, flat: F.linear(x, flat[1:].view(16, 16)), flat=nn.Parameter(torch.randn(257) / 4))
    matching(model.half(), torch.randn(3, 16).half())
    assert kinds(added) == [Product]


@needs_half
def test_an_activation_with_a_users_converter_is_not_fused(added):
    torch2trt.aten_converter(aten.relu.default)(lambda net, x: net.where(net.gt(x, 0), x, 0))
    matching(nn.Sequential(nn.Linear(16, 16), nn.ReLU()).half(), torch.randn(3, 16).half())
    assert [settings.activation for settings in added] == [0]


def test_a_widened_product_needs_no_float32_layers_on_any_tensorrt(added, monkeypatch):
    monkeypatch.setattr(quirks, "LEAVES_TIME_IN_HALF_LAYERS", False)
    model, x = nn.Sequential(conv(512, 8), nn.ReLU(), nn.MaxPool2d(2)), torch.randn(1, 512, 6, 6)
    matching(model, x)
    assert added == []
    converted = matching(model, x, widen_sums=True)
    assert kinds(added) == [Product] and added[0].activation
    (pool,) = (layer for layer in torch2trt._trt.layers_of(converted.network) if layer.type.name == "POOLING")
    assert pool.get_input(0).dtype.name == "HALF"


@pytest.mark.parametrize(
    ("columns", "plugins", "choices"), [(8, True, 0), (3, True, 1), (8, False, 1)], ids=["all", "some", "none"]
)
def test_sums_are_chosen_only_if_a_product_is_left_to_tensorrt(added, monkeypatch, columns, plugins, choices):
    calls, choose = [], precautions.products_to_widen
    monkeypatch.setattr(precautions, "products_to_widen", lambda *given: calls.append(1) or choose(*given))
    model = nn.Sequential(conv(), nn.ReLU(), conv(16, columns))
    matching(model, torch.randn(1, 16, 6, 6), widen_sums=True, plugins=plugins)
    assert len(calls) == choices


@pytest.mark.skipif(HAS_GPU, reason="it only reads networks")
class TestTheChoice:
    @pytest.mark.parametrize(
        "options", [{"plugins": False}, {"plugins": None}, {"refittable": True}, {"fp16_mode": False}]
    )
    def test_some_conversions_take_none(self, added, options):
        matching(nn.Sequential(nn.Linear(16, 16), norm()), torch.randn(4, 16), **options)
        assert added == []

    def test_a_kept_layer_stays_in_float32(self, added):
        matching(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 24)), torch.randn(4, 16), keep_float32=["1"])
        assert kinds(added) == [Product]

    @pytest.mark.parametrize(("most", "count"), [(4 * 9 * 48, 2), (4 * 9 * 48 - 1, 0)])
    def test_none_is_given_more_values_than_it_can_count(self, added, monkeypatch, most, count):
        monkeypatch.setattr(choice, "MOST_ELEMENTS", most)
        model = Net(lambda x, q, k, v: attended(*(by_heads(layer(x)) for layer in (q, k, v))), **linears(*"qkv"))
        matching(model, torch.randn(2, 9, 16), min_shapes=[(1, 9, 16)], max_shapes=[(4, 9, 16)])
        assert len(added) == count

    @pytest.mark.filterwarnings("ignore:This engine uses")
    @pytest.mark.parametrize(("is_hopper", "windows"), [(False, [1]), (True, [3, 1])])
    def test_by_default_a_large_model_gives_them_its_large_convolutions_only_on_hopper(
        self, added, monkeypatch, is_hopper, windows
    ):
        monkeypatch.setattr(choice, "_multiprocessors", lambda: 8)
        monkeypatch.setattr(choice, "_multiplies_on_hopper", lambda env: is_hopper)
        matching(nn.Sequential(conv(64, 64), conv(64, 8, 1)), torch.randn(1, 64, 64, 64), plugins=None)
        assert [settings.vertical_length for settings in added] == windows


def moved(x, pick):
    """One random op that moves values, with its arguments."""
    axis, shape = pick.randrange(x.ndim), list(x.shape)
    start, factor = pick.randrange(shape[axis]), pick.choice([n for n in (1, 2, 3, 4, 8) if shape[axis] % n == 0])
    moves = [
        (aten.permute.default, pick.sample(range(x.ndim), x.ndim)),
        (aten.transpose.int, axis, -1),
        (aten.view.default, [*shape[:axis], shape[axis] // factor, factor, *shape[axis + 1 :]]),
        (aten.view.default, [*shape[:axis], -1, *shape[axis + 2 :]]),
        (aten.view.default, pick.sample(shape, x.ndim)),
        (aten.slice.Tensor, axis, start - pick.choice([0, shape[axis]]), pick.randint(start + 1, shape[axis])),
        (aten.split.Tensor, factor, axis),
    ]
    return pick.choice(moves + [(aten.select.int, axis, -start), (aten.unbind.int, axis)] * (x.ndim > 1))


def test_every_tensor_on_a_trail_has_the_same_channels():
    pick, steps = random.Random(0), 0
    for _ in range(1500):
        x = torch.arange(576).view(pick.choice([(2, 3, 4, 24), (1, 16, 6, 6), (24, 24), (3, 1, 192)]))
        last = Value(tuple(x.shape), x.dtype, x.device)
        tensors, makers = {last: x}, {}
        for _ in range(pick.randint(1, 4)):
            op, *options = moved(tensors[last], pick)
            node = Node(op, (last, *options), {}, [], None)
            for y in call_op(node, (tensors[last], *options), {}):
                node.outputs.append(value := Value(tuple(y.shape), y.dtype, y.device))
                tensors[value], makers[value] = y, node
            last = pick.choice(node.outputs)

        def rows(found, tensors=tensors):
            last_axes = tuple(range(-len(found.axes), 0))
            whole = tensors[found.x].movedim(found.axes, last_axes).reshape(-1, found.pitch)
            return whole[:, found.first : found.first + found.count]

        start = Channels.of(last, *pick.sample(range(len(last.shape)), min(pick.randint(1, 2), len(last.shape))))
        for found in list(trail(start, makers))[1:] if start.axes else ():
            assert torch.equal(rows(found), rows(start))
            steps += 1
    assert steps > 1000
