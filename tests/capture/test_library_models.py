"""Small forms of libraries' models whose Python works on sizes, and saved programs, in engines of both precisions."""

import pytest
import torch
from torch import nn

import torch2trt
from random_weights import scenes, settle_norms
from support import DEVICE, Net, assert_same, convert, runner

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("fp16_mode", [False, True], ids=["float32", "half"])]


def assert_matches(converted, model, shapes, fp16_mode):
    for shape in shapes:
        x = scenes(*shape).to(DEVICE)
        with torch.no_grad():
            want = model(x)
        assert want.std() > 0.01 * want.abs().max()
        assert_same(runner(converted)(x), want, (2e-2 if fp16_mode else 1e-3) * float(want.abs().max()), relative=False)


def test_rt_detr_with_a_dynamic_batch(fp16_mode):
    transformers = pytest.importorskip("transformers")
    widths = [8, 16, 16, 16]
    backbone = transformers.RTDetrResNetConfig(
        layer_type="basic", embedding_size=8, depths=[1] * 4, hidden_sizes=widths, out_indices=[3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        **dict.fromkeys(["encoder_in_channels", "decoder_in_channels"], widths[2:]),
        **dict.fromkeys(["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 16),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_feature_levels"], 2),
        feat_strides=[16, 32],
        encode_proj_layers=[1],
        decoder_layers=1,
        num_queries=20,  # all of them, so that no near-tie chooses
    )
    detr = settle_norms(transformers.RTDetrForObjectDetection(config).to(DEVICE), scenes(8, 64, 64).to(DEVICE))
    model = Net(lambda x, detr: detr(x).pred_boxes.sort(1).values, detr=detr).eval()
    converted = convert(model, scenes(2, 64, 64), max_batch_size=3, fp16_mode=fp16_mode)
    assert_matches(converted, model, [(1, 64, 64), (3, 64, 64)], fp16_mode)


def test_depth_anything_with_a_dynamic_size(fp16_mode):
    transformers = pytest.importorskip("transformers")
    backbone = transformers.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=56,
        out_indices=[1, 2],
        reshape_hidden_states=False,
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        **dict.fromkeys(["reassemble_hidden_size", "fusion_hidden_size", "head_hidden_size"], 16),
        neck_hidden_sizes=[8, 8],
        reassemble_factors=[2, 1],
    )
    depth = transformers.DepthAnythingForDepthEstimation(config)
    for module in depth.modules():  # as they start, the depth fades to almost 0
        if isinstance(module, (nn.Conv2d, nn.ConvTranspose2d)):
            nn.init.kaiming_normal_(module.weight)
    depth.head.conv3.weight.data.abs_()
    model = Net(lambda x, depth: depth(x).predicted_depth, depth=depth).to(DEVICE).eval()
    shapes = {"min_shapes": [(1, 3, 28, 28)], "max_shapes": [(1, 3, 98, 112)]}
    converted = convert(model, scenes(1, 42, 70), fp16_mode=fp16_mode, **shapes)
    assert_matches(converted, model, [(1, 28, 28), (1, 56, 56), (1, 98, 112)], fp16_mode)


@pytest.mark.parametrize("form", ["traced", "scripted", "exported"])
def test_a_saved_resnet(form, fp16_mode):
    resnet = pytest.importorskip("torchvision").models.resnet18()
    model, x = settle_norms(resnet.to(DEVICE), scenes(8, 64, 64).to(DEVICE)), scenes(2, 64, 64).to(DEVICE)
    forms = {"traced": torch.jit.trace, "scripted": lambda m, _: torch.jit.script(m), "exported": torch.export.export}
    converted = torch2trt.torch2trt(forms[form](model, (x,)), [x], fp16_mode=fp16_mode)
    assert_matches(converted, model, [(2, 64, 64)], fp16_mode)
