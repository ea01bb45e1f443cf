import math

import pytest
import torch
from torch import nn

from support import Net, as_module, assert_same, computes_in_half, convert, floats, on_device, runner
from torch2trt._driver.opening import opened
from torch2trt._driver.precautions import with_precautions
from torch2trt._ir.options import Options

ops = pytest.importorskip("torchvision.ops")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(model, *inputs, also=(), tolerance=1e-5, **options):
    """Converts on the inputs themselves, since boxes cannot be all ones."""
    model = as_module(model)
    converted = convert(model, *inputs, **options)
    for arguments in on_device([inputs, *also]):
        with torch.no_grad():
            assert_same(runner(converted)(*arguments), model(*arguments), tolerance)
    return converted


class Deformable(nn.Module):
    def __init__(self, size=(3, 3), offset_groups=1, has_mask=True, groups=1, bias=True, **geometry):
        super().__init__()
        self.taps, self.has_mask = size[0] * size[1] * offset_groups, has_mask
        self.steer = nn.Conv2d(4, 3 * self.taps, size, **geometry)
        self.deform = ops.DeformConv2d(4, 6, size, groups=groups, bias=bias, **geometry)

    def forward(self, x):
        offsets, mask = self.steer(x).split([2 * self.taps, self.taps], 1)
        return self.deform(x, offsets * 3, mask.sigmoid() if self.has_mask else None)


def deformables():
    grouped = Deformable((2, 3), 4, False, groups=2, bias=False, stride=(2, 1), dilation=(1, 2), padding=(0, 2))
    return Net(lambda x, plain, grouped: (plain(x), grouped(x)), plain=Deformable(padding=1), grouped=grouped)


def test_deformable_convolutions():
    assert_matches(deformables(), floats(2, 4, 5, 6), also=[[floats(2, 4, 5, 6)]])


def test_deformable_convolutions_of_any_size():
    shapes = {"min_shapes": [(1, 4, 2, 1)], "max_shapes": [(3, 4, 9, 8)]}
    assert_matches(deformables(), floats(2, 4, 5, 6), also=[[floats(*s[0])] for s in shapes.values()], **shapes)


def test_deformable_convolutions_of_the_images_that_a_mask_picks():
    model = Net(lambda x, layer: layer(x[x[:, 0, 0, 0] > 0]), layer=Deformable(padding=1))
    assert_matches(model, floats(5, 4, 3, 3), also=[[floats(5, 4, 3, 3)]])


def test_a_deformable_convolution_under_fp16_mode():
    converted = assert_matches(Deformable(padding=1), floats(1, 4, 5, 6) / 4, fp16_mode=True, tolerance=4e-3)
    assert computes_in_half(converted.network)


def test_its_sums_can_be_widened():
    model = Net(lambda x, offsets, layer: layer(x, offsets), layer=ops.DeformConv2d(256, 4, 3))
    inputs = on_device([floats(1, 256, 6, 6), floats(1, 18, 4, 4)])
    with opened(as_module(model), inputs, Options(fp16_mode=True, widen_sums=True), builds=False) as request:
        assert with_precautions(request).to_widen


def test_samples_on_the_border_far_outside_or_not_finite_with_computed_weights():
    places = torch.tensor([-1e30, -math.inf, -1.5, -1, -0.5, 0, 1.5, 2, 2.5, 3, math.inf, 1e30])
    offsets = torch.stack(torch.meshgrid(places, places, indexing="ij"))[None]
    offsets = offsets - torch.stack(torch.meshgrid(*[torch.arange(12.0) - 4] * 2, indexing="ij"))
    x, weight = floats(1, 2, 4, 4), floats(3, 2, 1, 1)
    spoilt = x.clone()
    spoilt[0, 0, 0, 0] = math.nan
    assert_matches(lambda *a: ops.deform_conv2d(*a, padding=4), spoilt, offsets, weight, also=[[x, offsets, weight]])


def boxes(count, images, height, width):
    """On half pixels, so that roundings tie. Some leave the image, and some are empty or upside down."""
    corners = (torch.rand(count, 2) * 1.2 - 0.1) * torch.tensor([width, height])
    sizes = (torch.rand(count, 2) * 1.1 - 0.1) * torch.tensor([width, height])
    return torch.cat([torch.randint(images, (count, 1)), (torch.cat([corners, corners + sizes], 1) * 4).round()], 1) / (
        torch.tensor([1, 2, 2, 2, 2])
    )


def every_pool(x, regions, ratio=-1):
    pooled = ops.roi_pool(x, regions, (7, 3), 0.5), ops.ps_roi_pool(x, regions, (3, 2), 0.5)
    return *pooled, ops.ps_roi_align(x, regions, (2, 3), 0.5, ratio)


def test_regions():
    assert_matches(
        every_pool, floats(2, 12, 61, 9), boxes(60, 2, 61, 9), also=[[floats(2, 12, 61, 9), boxes(60, 2, 61, 9)]]
    )


def test_any_number_of_regions_in_an_image_of_any_size():
    shapes = {"min_shapes": [(2, 6, 3, 3), (1, 5)], "max_shapes": [(3, 6, 12, 11), (30, 5)]}
    also = [[floats(2, 6, 3, 3), boxes(1, 2, 3, 3)], [floats(3, 6, 12, 11), boxes(30, 3, 12, 11)]]
    assert_matches(lambda *a: every_pool(*a, ratio=2), floats(2, 6, 7, 8), boxes(9, 2, 7, 8), also=also, **shapes)


def test_regions_that_a_mask_picks():
    x, regions = floats(2, 6, 7, 8), boxes(9, 2, 7, 8)
    assert_matches(lambda x, regions: every_pool(x, regions[regions[:, 1] > 6]), x, regions)


def test_roi_pool_skips_nan():
    x = floats(1, 2, 6, 6)
    x[0, 0, :3], x[0, 1, 3:] = math.nan, -math.inf
    assert_matches(lambda x, regions: ops.roi_pool(x, regions, (1, 3), 0.5), x, boxes(9, 1, 6, 6))


def test_a_box_far_larger_than_its_image_fails_the_call():
    x, regions = floats(1, 2, 6, 6), boxes(3, 1, 6, 6)
    run = runner(convert(lambda x, regions: ops.roi_pool(x, regions, 2, 0.5), x, regions))
    with pytest.raises(ValueError, match="twice as long as its image"):
        run(*on_device([x, torch.tensor([[0.0, 0, 0, 90, 4]] * 3)]))


def test_float64_boxes_are_not_stretched_until_memory_runs_out():
    x, boxes = on_device([floats(1, 1, 8, 8).double(), torch.tensor([[0, 2, 2, 7, 7.0]]).double()])
    model = as_module(lambda x, boxes: ops.roi_align(x, boxes, 2))
    assert_same(runner(convert(model, x, boxes))(-x, boxes), model(-x, boxes), 1e-5)
