"""Transposed and computed convolutions, norms, pooling and attention."""

import torch
import torch.nn.functional as F
from torch import nn

from support import Net, floats

from .table import HALF_TOLERANCE, between, case, module_case, settled

IMAGES = between((1, 4, 3, 3), (3, 4, 9, 8))
TOKENS = between((1, 2, 8), (3, 9, 8))


def side_by_side(*modules):
    return Net(lambda x, each: [module(x) for module in each], each=nn.ModuleList(modules))


module_case(
    "transposed_convolutions",
    side_by_side(
        nn.ConvTranspose2d(4, 6, 4, 2, 1),
        nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), settled(nn.BatchNorm2d(6))),
        nn.ConvTranspose2d(4, 4, 2, 3, 0, output_padding=(2, 1), groups=4, bias=False),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, dilation=(2, 1)),
    ),
    floats(2, 4, 5, 6),
    **IMAGES,
)
module_case("transposed_1d", nn.ConvTranspose1d(3, 2, 3, 2, output_padding=1), floats(2, 3, 5))
module_case("transposed_3d", nn.ConvTranspose3d(3, 2, 2, 2), floats(1, 3, 2, 3, 4))
module_case(
    "transposed_in_half",
    nn.ConvTranspose2d(8, 8, 4, 2, 1),
    floats(1, 8, 5, 5),
    fp16_mode=True,
    tolerance=HALF_TOLERANCE,
)


@case(floats(1, 4, 7, 7), floats(4, 1, 3, 3))
def convolutions_with_computed_weights(x, kernels):
    return F.conv2d(x, kernels, kernels.sum((1, 2, 3)), 2, 1, groups=4), F.conv_transpose2d(x, kernels, None, 2)


module_case(
    "norms_by_the_inputs_statistics",
    side_by_side(
        settled(nn.GroupNorm(2, 4)),
        nn.InstanceNorm2d(4),
        settled(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
        settled(nn.BatchNorm2d(4, track_running_stats=False)),
        nn.LocalResponseNorm(3),
    ),
    floats(2, 4, 5, 6),
    **IMAGES,
)


@case(floats(2, 4, 5, 6) * 300, fp16_mode=True)
def norms_whose_squares_overflow_half(x):
    return F.normalize(x), F.group_norm(x, 2), F.instance_norm(x), x.norm(3, 1)


@case(floats(2, 4, 5, 6), **IMAGES)
def average_pooling_divisors(x):
    return F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool3d(x, 3, 2, 1, True)


@case(floats(2, 5, 8), **TOKENS)
def attention_and_its_masks(x):
    heads = x.unflatten(2, (2, 4)).transpose(1, 2)
    is_seen = (x[:, None, None, :, 0] > 0) | (torch.arange(x.shape[1], device=x.device) == 0)
    forms = [
        {},
        {"is_causal": True},
        {"scale": 0.3},
        {"attn_mask": is_seen},
        {"attn_mask": x[:, None, None, :, 1].contiguous()},
    ]
    return [F.scaled_dot_product_attention(heads, heads * 2, -heads, **form) for form in forms]


@case(floats(1, 2, 4, 8), torch.ones(4, 4).tril(-1).bool(), fp16_mode=True, tolerance=HALF_TOLERANCE)
def attention_to_nothing(x, is_seen):
    # CUDA's fused kernels overflow on the lowest float, and then disagree with eager's other ways.
    lowest = torch.where(is_seen, 0, -1e30 if x.is_cuda else torch.finfo(torch.float32).min)
    return [F.scaled_dot_product_attention(x, x, x, mask) for mask in (is_seen, lowest)]


def attend(x, attention, encoder):
    is_padding = (x[:, :, 0] > 1) & (torch.arange(x.shape[1], device=x.device) > 0)
    return attention(x, x, x, is_padding), attention(x, x * 2, -x, need_weights=False)[0], encoder(x)


module_case(
    "multi_head_attention",
    Net(
        attend,
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        encoder=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ),
    floats(2, 5, 8),
    **TOKENS,
)
