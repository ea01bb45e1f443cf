"""Python's own functions and slices, on dynamic sizes and on counts."""

import pytest
import torch

from support import assert_matches_eager, floats

FROM_3_TO_9 = {"min_shapes": [(2, 3)], "max_shapes": [(2, 9)], "also": [[floats(2, n)] for n in range(3, 10)]}


def written(x):
    y = x.clone()
    y[:, :5] = 0
    y[:, -4:] += x[:, :4]
    y[:, 4:8:2] *= 3
    return y


SLICES = {
    "heads": lambda x: (x[:, :5], x[0][:5], x[:, 1:5], x[:, :8:3], x[:, :-4], x[:, :7][:, :4]),
    "tails": lambda x: (x[:, -5:], x[:, 5:], x[:, 4:6], x[:, -7:-2], x[:, -6:5], x[:, 4::2]),
    "ends from sizes": lambda x: (
        x[:, : 2 * x.shape[1] - 6],
        x[0, :1].expand(6)[: x.shape[1]],
        x[:, : -x.shape[1] // 2],
    ),
    "used": lambda x: (x[:, :5].softmax(1) @ x[:, -5:].t(), x[:, :5].flatten(), torch.cat([x[:, 5:], x[:, :5]], 1)),
    "written": written,
}


@pytest.mark.parametrize("name", SLICES)
def test_a_slice_clamps_inside_the_range(name):
    assert_matches_eager(SLICES[name], floats(2, 6), **FROM_3_TO_9)


def test_a_slice_to_another_inputs_length_clamps():
    shapes = {"min_shapes": [(2,), (4,)], "max_shapes": [(9,), (7,)]}
    also = [[floats(a), floats(b)] for a in (2, 5, 9) for b in (4, 7)]
    assert_matches_eager(lambda a, b: a[: b.shape[0]] + b[: a.shape[0]], floats(5), floats(5), also=also, **shapes)
