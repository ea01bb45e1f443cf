"""Cases for resizing and its relatives."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support import floats

from .table import BYTES, HALF_TOLERANCE, between, case, integers, module_case


@case(floats(2, 3, 5, 7), tolerance=0)
def nearest(x):
    sizes = [(10, 14), (13, 4), (1, 1), (5, 7), (82, 41)]
    return [F.interpolate(x, size) for size in sizes], [F.interpolate(x, scale_factor=f) for f in (2, (3, 1), 0.5)]


@case(floats(2, 3, 6, 8))
def bilinear_half_pixel(x):
    by_size = [F.interpolate(x, size, mode="bilinear") for size in [(12, 16), (17, 3), (1, 1), (6, 1), (128, 127)]]
    return by_size, [F.interpolate(x, scale_factor=f, mode="bilinear") for f in (2, 0.5, (1.5, 3.25))]


@case(floats(2, 3, 5, 7))
def bilinear_aligned_corners(x):
    by_size = [F.interpolate(x, s, mode="bilinear", align_corners=True) for s in [(10, 14), (3, 20), (1, 1), (1, 9)]]
    return by_size, [F.interpolate(x, scale_factor=f, mode="bilinear", align_corners=True) for f in (2, 1.7, 0.6)]


@case(floats(1, 2, 90, 5))
def recomputed_scale_factor(x):
    modes = ("nearest", "bilinear")
    return [F.interpolate(x, scale_factor=(0.7, 1.7), mode=mode, recompute_scale_factor=True) for mode in modes]


@case(floats(2, 3, 1, 1))
def resize_from_one_pixel(x):
    return F.interpolate(x, (4, 5)), [F.interpolate(x, (4, 5), None, "bilinear", align) for align in (False, True)]


@case(floats(2, 3, 10), floats(1, 2, 3, 4, 5))
def resize_one_and_three_axes(line, volume):
    lines = [F.interpolate(line, 17), *(F.interpolate(line, 7, None, "linear", align) for align in (False, True))]
    volumes = [F.interpolate(volume, (5, 3, 9), None, "trilinear", align) for align in (False, True)]
    return lines, volumes, F.interpolate(volume, scale_factor=2)


module_case(
    "upsample_modules",
    nn.Sequential(nn.Upsample(scale_factor=2), nn.UpsamplingBilinear2d((9, 11)), nn.UpsamplingNearest2d((20, 5))),
    floats(1, 2, 4, 5),
)


@case(floats(2, 3, 8, 10), **between((1, 3, 2, 2), (4, 3, 40, 33), (3, 3, 13, 21)))
def resize_dynamic(x):
    small, (height, width) = F.avg_pool2d(x, 2), x.shape[2:]
    return (
        F.interpolate(small, x.shape[-2:]),
        F.interpolate(small, (height, width), mode="bilinear"),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=0.5, mode="bilinear", recompute_scale_factor=True),
        F.interpolate(x, (height // 2 + 1, 6), mode="bilinear"),
    )


@case(floats(1, 2, 3, 700).half(), tolerance=HALF_TOLERANCE)
def resize_half_beyond_2048(x):
    return F.interpolate(x, (5, 4500)), [F.interpolate(x, (5, 4500), None, "bilinear", a) for a in (False, True)]


@case(BYTES.reshape(1, 3, 5, 8))
def resize_bytes(x):
    return F.interpolate(x, scale_factor=2)


@case(floats(2, 3, 6, 9))
def bicubic(x):
    by_size = [F.interpolate(x, s, None, "bicubic", align) for s in [(13, 4), (1, 1)] for align in (False, True)]
    return by_size, [F.interpolate(x, scale_factor=f, mode="bicubic") for f in (2, (1.7, 0.6))]


@case(floats(1, 2, 9, 30))
def antialiased(x):
    sizes = [(4, 7), (20, 45), (1, 40)]
    by_size = [F.interpolate(x, s, mode=mode, antialias=True) for s in sizes for mode in ("bilinear", "bicubic")]
    return by_size, F.interpolate(x, None, (0.4, 1.25), "bilinear", antialias=True)


@case(floats(2, 3, 10), floats(1, 2, 7, 12), floats(1, 2, 3, 8, 5))
def area(line, image, volume):
    by_size = [F.interpolate(x, size, mode="area") for x, size in ((line, 4), (image, (3, 17)), (volume, (2, 4, 7)))]
    return by_size, F.interpolate(image, scale_factor=0.6, mode="area")


@case(floats(2, 3, 7), floats(1, 2, 5, 7), floats(1, 1, 3, 5, 7))
def factors_that_leave_a_remainder(*inputs):
    blends = [F.interpolate(x, None, 1.7, mode) for x, mode in zip(inputs, ("linear", "bilinear", "trilinear"))]
    return blends, [F.interpolate(x, None, 1.7, mode) for x in inputs for mode in ("nearest", "nearest-exact")]


@case(floats(1, 2, 8, 11), **between((1, 2, 5, 5), (2, 2, 95, 40), (1, 2, 90, 33)))
def fractional_factors_on_dynamic_axes(x):
    return (
        F.interpolate(x, scale_factor=(0.7, 1.7)),
        F.interpolate(x, scale_factor=0.7, mode="bilinear").flatten(2),
        F.interpolate(x, scale_factor=0.7, mode="bicubic", align_corners=True),
        F.interpolate(x, scale_factor=0.4, mode="bilinear", antialias=True),
        F.interpolate(x, scale_factor=0.7, mode="area"),
        F.interpolate(x, (math.floor(x.shape[2] * 0.7), math.ceil(x.shape[3] * 1.1))),
    )


@case(floats(1, 4, 5, 7).contiguous(memory_format=torch.channels_last))
def channels_last(x):
    return [F.interpolate(x, (8, 4), mode=mode) for mode in ("nearest-exact", "bilinear", "bicubic", "area")]


@case(floats(1, 2, 5, 7).half(), resize="exact-layers", tolerance=HALF_TOLERANCE)
def gathered_resizes_in_half(x):
    return [F.interpolate(x, (3, 2501), mode=mode) for mode in ("nearest-exact", "bilinear", "bicubic", "area")]


@case(floats(1, 2, 5, 7), floats(1, 6, 6, 2) / 2, fp16_mode=True, tolerance=HALF_TOLERANCE)
def gathered_resizes_under_fp16_mode(x, grid):
    y = F.conv2d(x, torch.full((1, 2, 1, 1), 0.5, device=x.device))
    resized = F.interpolate(y, None, 1.7, "bilinear"), F.interpolate(y, (2, 3), mode="bicubic", antialias=True)
    return resized, F.grid_sample(y, grid, align_corners=False)


@case(BYTES.reshape(1, 3, 5, 8))
def gathered_bytes(x):
    return F.interpolate(x, scale_factor=1.7), F.interpolate(x, (7, 3), mode="nearest-exact")


@case(floats(1, 2, 4, 5))
def legacy_spellings(x):
    return F.upsample(x, (6, 6), mode="bicubic"), F.upsample_nearest(x, scale_factor=2), F.upsample_bilinear(x, (3, 9))


@case(floats(1, 2, 5), floats(1, 2, 4, 5), floats(1, 1, 3, 4, 5))
def aten_spellings(line, image, volume):
    aten, results = torch.ops.aten, []
    for rank, (x, linear) in enumerate(((line, "linear"), (image, "bilinear"), (volume, "trilinear")), 1):
        results += [
            getattr(aten, f"{n}{rank}d")(x, [7] * rank) for n in ("upsample_nearest", "_upsample_nearest_exact")
        ]
        results.append(getattr(aten, f"upsample_{linear}{rank}d")(x, [7] * rank, True))
    blends = aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa
    return results, [blend(image, [6, 8], False, 1.7, 1.7) for blend in blends]


@case(floats(2, 3, 10), floats(2, 7, 9), floats(1, 2, 5, 4, 7))
def adaptive_pooling_at_uneven_sizes(line, image, volume):
    averages = F.adaptive_avg_pool1d(line, 4), F.adaptive_avg_pool2d(image, (3, 11)), F.adaptive_avg_pool3d(volume, 3)
    maxima = F.adaptive_max_pool1d(line, 4, True), F.adaptive_max_pool2d(image, (3, None), return_indices=True)
    return averages, maxima, F.adaptive_max_pool3d(volume, (2, 5, 1))


@case(floats(1, 2, 9, 8), **between((1, 2, 2, 1), (2, 2, 70, 33), (1, 2, 6, 6)))
def adaptive_pooling_dynamic(x):
    size = x.shape[2] // 2, 3
    return F.adaptive_avg_pool2d(x, 6), F.adaptive_max_pool2d(x, size, True), F.adaptive_avg_pool1d(x[0], 5)


@case(floats(2, 8, 4, 6), integers(9, 3, 3), tolerance=0)
def pixel_shuffles(x, n):
    return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.pixel_shuffle(n, 3), F.pixel_unshuffle(n, 3)


@case(floats(2, 8, 4, 6), tolerance=0, **between((1, 8, 1, 1), (3, 8, 9, 7)))
def pixel_shuffles_dynamic(x):
    return F.pixel_shuffle(x, 2), F.pixel_unshuffle(F.interpolate(x, scale_factor=3), 3)


@case(floats(2, 2, 3), floats(1, 3, 4))
def affine_grids(plane, space):
    return F.affine_grid(plane, (2, 1, 4, 7), True), F.affine_grid(space, (1, 2, 3, 1, 5), False)


@case(floats(2, 3, 5, 7), **between((1, 3, 2, 2), (3, 3, 9, 12)))
def spatial_transformer(x):
    grid = F.affine_grid(x[:, :, 0, :2].mT / 2, x.shape, align_corners=False)
    forms = ("bilinear", "zeros", False), ("bilinear", "reflection", True), ("bicubic", "border", False)
    return [F.grid_sample(x, grid, *form) for form in forms]
