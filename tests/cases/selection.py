"""Cases for selections, and for what their indices feed."""

import torch
import torch.nn.functional as F

from support import floats

from .table import AWKWARD_ROWS, BYTES, LARGE, between, case, integers


@case(floats(2, 5, 4, 6))
def argmax_along_each_axis(x):
    return [x.argmax(dim) for dim in (0, 1, -2, -1)], x.argmin(1, keepdim=True)


@case(floats(2, 3, 7), floats(9), floats())
def argmax_flat_and_low_rank(x, row, scalar):
    return x.argmax(), x.argmin(keepdim=True), row.argmax(0), scalar.argmax(), scalar.argmax(0, keepdim=True)


@case(floats(3, 2, 2, 2, 2, 3))
def selection_beyond_the_last_four_axes(x):
    return x.argmax(0), tuple(x.topk(2, dim=0))


@case(AWKWARD_ROWS, AWKWARD_ROWS.half(), tolerance=0)
def argmax_ties_nan_and_infinities(x, half):
    return x.argmax(1), x.argmin(1), half.argmax(1), half.argmin(1), x.t().argmax(0)


@case(AWKWARD_ROWS, tolerance=0)
def max_and_min_with_indices(x):
    return x.max(1), x.min(-1, keepdim=True)


@case(torch.tensor([[2**24, 2**24 + 1, 2**24], [-(2**30), -(2**30) - 1, -(2**30) + 1]]), BYTES)
def argmax_of_integers(large, small):
    return large.argmax(1), large.int().argmin(1), large.max(1), small.argmax(1)


@case(floats(2, 5, 6), **between((1, 1, 1), (3, 300, 9)))
def argmax_dynamic(x):
    return x.argmax(1), x.argmin(-1), x.argmax()


@case(floats(2, 6, 9), floats(15), tolerance=0)
def topk(x, row):
    return x.topk(3), x.topk(6, dim=1, largest=False), x.topk(1, 0), row.topk(4)


@case(AWKWARD_ROWS, AWKWARD_ROWS.half(), tolerance=0)
def topk_ranks_nan_above_infinity(x, half):
    return [y.topk(k, largest=largest).values for y in (x, half) for k, largest in ((5, True), (3, False))]


@case(floats(2, 12), tolerance=0, **between((1, 4), (3, 5000)))
def topk_dynamic(x):
    return x.topk(4)


@case(floats(2, 1, 12), fp16_mode=True)
def large_indices_under_fp16_mode(x):
    scores = F.pad(F.conv1d(x, x.new_ones(1, 1, 1)), (3001, 0), value=-8.0)
    index = scores.topk(4).indices
    return index, index // 59, index % 59, scores.argmax(-1), index.float() + 0.5


@case(floats(2, 40, 3), AWKWARD_ROWS.repeat(1, 8).t(), tolerance=0)
def argmax_along_long_inner_axes(x, awkward):
    return x.argmax(1), x.min(1), awkward.argmax(0), awkward.argmin(0)


@case(floats(2, 5, 4, 6), tolerance=0, **between((1, 5, 1, 1), (3, 5, 30, 9), (2, 5, 7, 7)))
def labels_of_a_dynamic_upsampling(x):
    return [F.interpolate(y, scale_factor=2).argmax(1) for y in (x, x.half())]


@case(floats(3, 5), floats(), tolerance=0)
def topk_of_nothing_and_of_a_scalar(x, scalar):
    return x.topk(0), scalar.topk(1), scalar.sort(), x.topk(5, sorted=False).values.sort().values


@case(floats(2, 12), tolerance=0, **between((1, 1), (3, 90), (2, 7)))
def topk_with_k_from_a_shape(x):
    return x.topk(x.shape[1] // 3), x.topk(x.shape[1], largest=False), x.topk(torch.sym_min(x.shape[1], 10))


@case(floats(2, 9001), tolerance=0)
def topk_of_long_rows(x):
    return x.topk(50), x.topk(7, largest=False), x.topk(3841)


@case(LARGE, torch.tensor([[2**24, 2**24 + 1, -(2**31), 2**31 - 1, 5]]), torch.randperm(200).byte())
def topk_and_sort_of_integers(large, edges, small):
    return large.topk(3), edges.topk(3), edges.sort(descending=True), small.topk(4), small.sort()


@case(torch.tensor([1e-40, 3e-40, -1e-45, 2e-40, 0.0, -1e-40, 1e-31, 1.0, 2e-38, 1e-45]), tolerance=0)
def selections_among_subnormal_numbers(x):
    return x.topk(10), x.topk(5, largest=False), x.sort(), x[:5].argmax(), x[:5, None].argmin(0)


@case(AWKWARD_ROWS, floats(3, 4) > 0, tolerance=0)
def stable_sorts(x, mask):
    return [x.sort(stable=True, dim=dim, descending=down) for dim, down in ((1, False), (0, True))], mask.sort(
        stable=True
    )


@case(floats(2, 9), tolerance=0, **between((1, 1), (4, 5000), (3, 77), (2, 1025)))
def sort_dynamic(x):
    return x.sort(), (x * 3).floor().argsort(dim=1, stable=True, descending=True)


@case(floats(2, 90), tolerance=0, **between((1, 1), (4, 700), (3, 77)))
def sort_dynamic_by_the_layer(x):
    return x.sort(descending=True), (x * 3).floor().sort(stable=True), (x > 0).sort(stable=True)


@case(BYTES[:0], BYTES, floats(0, 3) > 0)
def empty_selections(nothing, small, mask):
    return nothing.sort(), small.topk(0), mask.sort(0), nothing.argmax(1)


@case(integers(3, 8), floats(3, 8))
def each_against_every_other(n, x):
    counts = [(y[:, :, None] < y[:, None]).sum(1) for y in (n, x)]
    return counts, (n[:, :, None] - n[:, None]).sum(1), ((x[:, :, None] - x[:, None]) * (x[:, :, None] > 0)).sum(1)


@case(AWKWARD_ROWS.half(), tolerance=0)
def selections_in_half(x):
    return x.sort(stable=True), F.max_pool2d(x[None], 2, 1, return_indices=True), x.max(0)


@case(floats(2, 3, 9), floats(2, 2, 7, 8), floats(1, 4, 5, 6), tolerance=0)
def max_pooling_with_indices(line, image, volume):
    with_indices = [
        F.max_pool1d(line, 3, 2, 1, return_indices=True),
        F.max_pool2d(image, (3, 2), 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        F.max_pool3d(volume, 2, 1, return_indices=True),
    ]
    return with_indices, F.max_pool2d(image, 2, dilation=2), F.max_pool3d(volume, 3, 2, 1, ceil_mode=True)


@case(floats(1, 2, 8, 6), tolerance=0, **between((1, 2, 2, 2), (3, 2, 21, 30), (2, 2, 7, 7)))
def pooling_and_unpooling_dynamic(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    return indices, F.max_unpool2d(values * 2, indices, 2, output_size=x.shape[2:])


@case(floats(2, 3, 8), floats(1, 2, 4, 4, 6), tolerance=0)
def unpooling(line, volume):
    return (
        F.max_unpool1d(*F.max_pool1d(line, 3, 1, return_indices=True), 3, 1),
        F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2),
    )


@case(floats(2, 6, 5), floats(2, 6, 4), tolerance=0)
def indices_feed_a_detection_head(scores, boxes):
    best, index = scores.flatten(1).topk(4)
    box, label = torch.div(index, 5, rounding_mode="trunc"), index % 5
    chosen = boxes.gather(1, box[..., None].expand(-1, -1, 4)), boxes[torch.arange(2, device=box.device)[:, None], box]
    return best, chosen, F.one_hot(label, 5), label == 2, boxes[0].index_select(0, box[0])


@case(floats(2, 6, 5), tolerance=0, **between((1, 3, 5), (3, 9, 5)))
def indices_feed_indexing_dynamic(x):
    order, winner = x[..., 0].argsort(1), x[0, :, 0].argmax()
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    sorted_rows = x[rows, order], x.take_along_dim(order[..., None], 1), torch.take_along_dim(x, order)
    return sorted_rows, x[:, winner], x[..., winner, 1:], x[0, :, 0][winner], F.one_hot(x.argmax(1), x.shape[1])


@case(floats(3, 4, 5, 2), integers(2, 3, low=-3, high=3), integers(3, low=0, high=2), floats(3, 4) > 0, tolerance=0)
def indexing_by_tensors(x, signed, small, mask):
    mixed = x[signed], x[:, signed, small], x[signed, :, small], x[..., small], x[[2, 0, -1]], x[:, None, small, 1]
    return mixed, mask[small], mask.gather(1, small[None]), torch.take_along_dim(x, small.view(3, 1, 1, 1), 3)


@case(torch.tensor([-(2**30) - 1, -15, -14, -1, 0, 6, 7]), torch.tensor([3, -4, 7, 2, -5, -4, 7]))
def integer_division_towards_zero(n, m):
    return torch.div(n, m, rounding_mode="trunc"), torch.div(n, 7, rounding_mode="trunc")


@case(LARGE, LARGE.flip(1) // 2**20 | 1)
def large_integers_divided_beside_comparisons(n, m):
    """Comparisons draw the divisions into TensorRT 8's graph compiler."""
    return [torch.where(n > m, y, -y) for y in (n // 7, n % 7, n // m, n % m)], torch.where(n > m, n, m).byte()
