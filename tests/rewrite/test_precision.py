"""Half precision goes only where it was chosen. TensorRT 8's builder would take it further wherever that is faster."""

from collections import OrderedDict
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cases import HALF_TOLERANCE
from support import (
    Net,
    assert_matches_eager,
    assert_same,
    computes_in_half,
    convert,
    floats,
    layer_types,
    needs_half,
    on_device,
    runner,
)
from torch2trt import BuildError, ConversionError, _safety, _trt, tensorrt_converter, trt
from torch2trt._build import building
from torch2trt._trt import quirks, weak_typing
from torch2trt._trt.plugins import settings

LARGE = floats(1, 64, 2048) * 1e6


def mask(x, conv):
    scores = conv(x).relu()
    return F.interpolate(conv(scores + conv(scores.mean((2, 3), keepdim=True))), scale_factor=2).argmax(1)


def test_what_follows_a_convolution_stays_in_half():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
    network = assert_matches_eager(model, floats(1, 8, 4, 4), fp16_mode=True, tolerance=HALF_TOLERANCE).network
    outputs = [network.get_layer(index).get_output(0) for index in range(network.num_layers)]
    assert [output.dtype for output in outputs] == [trt.float16] * 5 + [trt.float32]


@needs_half
def test_float32_stays_exact_beside_half():
    def forward(x, first, second):
        chosen = torch.where((first > 0) & (second > 0), x, -x)
        return chosen, F.interpolate(chosen, scale_factor=2).argmax(2)

    assert_matches_eager(forward, LARGE, floats(*LARGE.shape).half(), floats(*LARGE.shape).half(), tolerance=0)


@needs_half
def test_a_region_with_many_edges_is_exact_or_refused():
    """TensorRT 8.5 offers such a region only in half precision."""

    def forward(wide, narrow):
        chosen = (narrow[0] > 0) & (wide[0] > 0)
        return [torch.where(chosen, x, -x) for x in (*wide, *narrow)]

    inputs = [floats(1, 1, 4, 5) * 1e6 for _ in range(6)], [floats(1, 1, 4, 5).half() for _ in range(6)]
    try:
        assert_matches_eager(forward, *inputs, tolerance=0)
    except BuildError as error:
        assert "only in half precision" in str(error)


def test_a_model_that_would_be_rounded_is_built_in_float32(monkeypatch):
    def build(builder, network, *rest):
        if computes_in_half(network):
            raise weak_typing.UnsafeInHalf("it can build these layers only in half precision")
        return true_build(builder, network, *rest)

    true_build = building.build
    monkeypatch.setattr(building, "build", build)
    with pytest.warns(UserWarning, match="tries again without fp16_mode, because it can build these layers only"):
        converted = assert_matches_eager(nn.Conv2d(8, 8, 1), floats(1, 8, 4, 4), fp16_mode=True, tolerance=1e-5)
    assert "precision: float32" in repr(converted)


def test_half_precision_is_not_allowed_beside_the_loop_of_nms():
    ops = pytest.importorskip("torchvision.ops")
    network = convert(lambda boxes, scores: ops.nms(boxes, scores, 0.5), floats(9, 4), floats(9)).network
    with pytest.raises(weak_typing.UnsafeInHalf, match="Convert that by itself"):
        weak_typing.refuse_loops_with_a_selector(network, "Detector")


def test_boxes_stay_exact_through_nms_under_fp16_mode():
    ops = pytest.importorskip("torchvision.ops")

    def forward(images, conv, boxes):
        scores = conv(images).flatten(1)[0]
        best = ops.nms(boxes, scores, 0.3)
        return boxes[best], scores[best]

    corners = torch.rand(64, 2) * 100 + 3000  # half precision has only the even numbers there
    model = Net(forward, conv=nn.Conv2d(8, 1, 1, bias=False), boxes=torch.cat([corners, corners + 30], 1))
    nn.init.ones_(model.conv.weight)
    images = torch.randperm(64).view(1, 1, 8, 8).repeat(1, 8, 1, 1) / 8  # their sums are exact
    assert_matches_eager(model, images, fp16_mode=True, tolerance=0)


@pytest.mark.rtx
@pytest.mark.filterwarnings("ignore:This engine is for")
@pytest.mark.parametrize("form", ["plain", "causal", "masked", "module"])
def test_attention_becomes_tensorrts_fused_kernel(form):
    def forward(x, attention):
        if form == "module":
            return attention(x, x, x, need_weights=False)[0]
        heads = attention.out_proj(x).unflatten(2, (2, 64)).transpose(1, 2)
        is_seen = x[:, None, None, :, 0] > -1 if form == "masked" else None
        return F.scaled_dot_product_attention(heads, heads * 2, -heads, is_seen, is_causal=form == "causal")

    model = Net(forward, attention=nn.MultiheadAttention(128, 2, batch_first=True))
    converted = convert(model, floats(2, 32, 128), fp16_mode=True, max_batch_size=4)
    assert b"_gemm_mha" in bytes(converted.engine.serialize())


def test_an_input_that_a_convolution_reads_stays_exact_for_its_other_readers():
    model = Net(lambda x, first, second: (first(x), second(x), -x), first=nn.Conv2d(8, 8, 1), second=nn.Conv2d(8, 8, 3))
    x = on_device(floats(1, 8, 64, 64))
    assert torch.equal(runner(convert(model, x, fp16_mode=True))(x)[2], -x)


@needs_half
def test_global_pooling_of_half_is_not_widened_and_does_not_overflow():
    def forward(*images):
        return [F.adaptive_avg_pool2d(x, 1) for x in images]

    images = [(floats(2, 8, *size) * 10000 + 40000).half() for size in ((7, 7), (64, 128), (65, 129))]
    converted = assert_matches_eager(forward, *images, tolerance=2.0**-10)
    assert layer_types(converted) == ["REDUCE", "POOLING", "REDUCE", "REDUCE"]


def test_linear_layers_as_convolutions(monkeypatch):
    def forward(x, biased, plain, weight):
        rows = x.flatten(0, 1)
        scaled = torch.addmm(weight[0], rows, weight, beta=0.5)
        return biased(x), plain(x), scaled, torch.addmm(rows[:, :4], rows, weight), torch.bmm(x[:1], weight[None])

    monkeypatch.setattr(quirks, "CANNOT_PIN_LINEAR_LAYERS", True)
    model = Net(forward, biased=nn.Linear(8, 5), plain=nn.Linear(8, 3, bias=False), weight=floats(8, 4) / 8)
    options = {"fp16_mode": True, "max_batch_size": 4, "also": [[floats(4, 3, 8)]], "tolerance": HALF_TOLERANCE}
    assert "MATRIX_MULTIPLY" not in layer_types(assert_matches_eager(model, floats(2, 3, 8), **options))


@pytest.mark.parametrize(
    ("name", "offered", "allowed", "refused"),
    [
        ("{ForeignNode[a...b]}", [trt.float16, trt.float32], [1], False),
        ("{ForeignNode[a...b]}", [trt.float16], [], True),
        ("a convolution", [trt.float16, trt.float32], [0, 1], False),
    ],
)
def test_only_compiled_regions_are_held_to_float32(name, offered, allowed, refused):
    context, only_in_half = Mock(num_inputs=1, num_outputs=1), []
    context.name = name
    choices = [Mock(**{"get_algorithm_io_info.return_value.dtype": dtype}) for dtype in offered]
    assert weak_typing.select_float32_edges(context, choices, only_in_half) == allowed
    assert only_in_half == [name] * refused


@pytest.mark.parametrize("dynamic", [{}, {"max_batch_size": 2}], ids=["fixed", "dynamic"])
def test_the_argmax_of_half_scores_is_not_widened(dynamic):
    converted = convert(Net(mask, conv=nn.Conv2d(8, 8, 1)), floats(1, 8, 4, 4), fp16_mode=True, **dynamic)
    assert not weak_typing.may_compile_float32(converted.network)


@pytest.mark.parametrize(
    "model", [lambda x: x.argmax(1), lambda x: x.int() + 0.5, lambda x: x @ x], ids=["bools", "integers", "products"]
)
def test_float32_that_the_graph_compiler_may_get_is_found(model):
    assert weak_typing.may_compile_float32(convert(model, floats(4, 4)).network)


@pytest.mark.gpu
def test_a_custom_converters_layers_are_pinned_too():
    if _trt.is_strongly_typed():
        pytest.skip("only TensorRT 8 needs pins")

    @tensorrt_converter("torch.neg")
    def convert_neg(ctx):
        ctx.method_return._trt = ctx.network.add_unary(ctx.method_args[0]._trt, trt.UnaryOperation.NEG).get_output(0)

    converted = assert_matches_eager(lambda x, y: (torch.neg(x), y), LARGE, floats(2).half(), tolerance=0)
    assert converted.network.get_layer(0).precision_is_set


def plugin_layer(given, made):
    layer = Mock(num_inputs=1, num_outputs=1, precision=None, precision_is_set=False)
    layer.get_input(0).dtype, layer.get_output(0).dtype, layer.output_type_is_set.return_value = given, made, False
    return layer


def test_a_users_plugin_is_held_to_float32(monkeypatch):
    monkeypatch.setattr(_trt, "layer_type", lambda layer: "PLUGIN_V2")
    layer = plugin_layer(trt.float32, trt.float32)
    weak_typing.pin(layer)
    assert layer.precision == trt.float32


@pytest.mark.parametrize(
    ("plugin", "types"),
    [
        (settings.TopK(True, 5, True), [(0, trt.float16)]),
        (settings.TopK(False, 5, True), []),
        (settings.Argmax(True, 0, True, False), []),
        (settings.ResizeArgmax(True, 0, False, 0, 8, 8, 0, 0, 0), []),
        (settings.LayerNorm(gives_float=True), [(0, trt.float16)]),
    ],
)
def test_our_plugins_get_no_precision_and_only_a_half_result_gets_a_type(plugin, types):
    layer = plugin_layer(trt.float16, trt.float32)
    weak_typing.pin_own_plugin(layer, plugin.half_results)
    assert layer.precision is None
    assert [call.args for call in layer.set_output_type.call_args_list] == types


def test_layers_of_attention_share_the_work_on_their_mask():
    def forward(x, is_seen, depth):
        for _ in range(depth):
            x = F.scaled_dot_product_attention(x, x, x, is_seen)
        return x

    inputs = floats(1, 2, 4, 8), torch.ones(4, 4).tril().bool()
    two, three = (layer_types(assert_matches_eager(forward, *inputs, depth, tolerance=1e-4)) for depth in (2, 3))
    assert three.count("REDUCE") == two.count("REDUCE")
    assert three.count("SELECT") <= two.count("SELECT") + 3  # each layer zeroes its own masked rows


def stages():
    body = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    return nn.Sequential(OrderedDict(body=body, body2=nn.Conv2d(8, 8, 1), again=body[0]))


def convolutions(converted):
    layers = map(converted.network.get_layer, range(converted.network.num_layers))
    return [layer for layer in layers if _trt.layer_type(layer) == "CONVOLUTION"]


@pytest.mark.parametrize(
    ("choose", "kept"),
    [
        (lambda model: ["body"], [True, True, False, True]),
        (lambda model: [model.body2], [False, False, True, False]),
        (lambda model: "again", [True, False, False, True]),
        (lambda model: ["body.3"], [False, True, False, False]),
    ],
    ids=["with children", "a module", "a second name", "a folded norm"],
)
def test_keep_float32(monkeypatch, choose, kept):
    model, search = stages(), Mock(wraps=_safety.Search)
    monkeypatch.setattr(_safety, "Search", search)
    options = {"fp16_mode": True, "keep_float32": choose(model), "tolerance": HALF_TOLERANCE}
    converted = assert_matches_eager(model, floats(1, 8, 4, 4), **options)
    assert [layer.get_output(0).dtype == trt.float32 for layer in convolutions(converted)] == kept
    searched = [node for node in search.call_args[0][0].nodes if node.op is torch.ops.aten.convolution.default]
    assert [node.precision != torch.float16 for node in searched] == kept  # overflow is sought in the same precisions


def test_keep_float32_holds_against_int8():
    model, x = stages()[:2], on_device(floats(1, 8, 4, 4))
    converted = convert(
        Net(lambda x, model: (model.body(x), model.body2(x)), model=model),
        x,
        int8_mode=True,
        keep_float32=["model.body"],
    )
    assert_same(runner(converted)(x)[0], model.body(x).detach(), 1e-5)
    assert "QUANTIZE" in layer_types(converted)


@pytest.mark.rtx
def test_the_engine_cache_tells_what_is_kept(monkeypatch):
    digests, model, x, plan = [], stages(), floats(1, 8, 4, 4), building._plan

    def noting_the_digest(request, made, messages):
        digests.append(made.digest)
        return plan(request.changed(build_cache=False), replace(made, digest=None), messages)

    monkeypatch.setattr(_trt, "times_kernels", lambda: True)
    monkeypatch.setattr(building, "_plan", noting_the_digest)
    for kept in (["body"], [model.body], ["body2"]):
        convert(model, x, fp16_mode=True, keep_float32=kept)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"keep_float32": ["bodyy.2"]}, ValueError, "'bodyy.2', which is not a submodule.*Did you mean 'body.2'"),
        ({"keep_float32": [nn.ReLU()]}, ValueError, "a ReLU, which is not a submodule"),
        ({"keep_float32": True}, TypeError, "a list of submodules or of their names, not True"),
        ({"keep_float32": ["body"], "use_onnx": True}, ConversionError, "Convert without use_onnx"),
    ],
)
def test_mistakes_in_keep_float32(options, error, words):
    with pytest.raises(error, match=words):
        convert(stages(), floats(1, 8, 4, 4), fp16_mode=True, **options)
