"""Every mode at every pair of lengths, through one dynamic engine for each rank and route. The CPU takes a slice."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from support import DEVICE, HAS_GPU, convert, runner

LONGEST = 4096
NEAREST = [{"mode": "nearest"}, {"mode": "nearest-exact"}]


def blends(*modes, **options):
    return [{"mode": mode, "align_corners": align, **options} for mode in modes for align in (False, True)]


FORMS = {
    "1-D": (1, [*NEAREST, *blends("linear"), {"mode": "area"}]),
    "2-D": (2, [*NEAREST, *blends("bilinear", "bicubic")]),
    "2-D filters": (2, [{"mode": "area"}, *blends("bilinear", "bicubic", antialias=True)]),
    "3-D": (3, [*NEAREST, *blends("trilinear"), {"mode": "area"}]),
}


def eager_on_the_cpu(x, size, form):
    """The CPU rounds nearest-exact as CUDA does only in 2-D, and antialiases wrongly along the height of one column."""
    if form["mode"] != "nearest-exact" and not form.get("antialias"):
        return F.interpolate(x, size, **form)
    for axis, length in reversed(list(enumerate(size, 2))):
        rows = x.transpose(axis, -1)
        resized = F.interpolate(rows.reshape(-1, 1, 1, rows.shape[-1]), (1, length), **form)
        x = resized.reshape(*rows.shape[:-1], length).transpose(axis, -1)
    return x


def eager(x, size, form):
    if not HAS_GPU:
        return eager_on_the_cpu(x, size, form)
    try:
        return F.interpolate(x, size, **form)
    except RuntimeError as error:
        if "shared memory" not in str(error):
            raise
        return eager_on_the_cpu(x.cpu(), size, form).to(x.device)  # CUDA cannot antialias by such a ratio


def short_shapes(rank):
    """All pairs of lengths up to 128, dealt out to the axes."""
    pairs = list(itertools.product(range(1, 129), repeat=2))
    random.Random(rank).shuffle(pairs)
    pairs += pairs[: -len(pairs) % rank]
    shapes = [list(zip(*pairs[start : start + rank])) for start in range(0, len(pairs), rank)]
    edges = [[(a,) * rank, (b,) * rank] for a, b in [(1, 1), (1, 5), (5, 1), (7, 7), (2, 25), (2, 82), (2, 41)]]
    return edges + (shapes if HAS_GPU else shapes[: 40 // rank**2])


def long_shapes(rank):
    draw = random.Random(rank).randint
    for trial in range(600 if HAS_GPU else 4):
        long_axis = trial % 2 if rank == 2 else rank - 1
        yield [tuple(draw(1, LONGEST if axis == long_axis else 4) for axis in range(rank)) for _ in range(2)]


@pytest.mark.parametrize(
    ("name", "resize"),
    [
        *((name, "auto") for name in FORMS),
        *((f"{rank}-D", "exact-layers") for rank in (1, 2, 3)),
        *(pytest.param(name, "plugin", marks=pytest.mark.plugins) for name in FORMS),
    ],
)
def test_every_pair_of_lengths(name, resize):
    rank, forms = FORMS[name]
    if resize == "exact-layers":  # these two never take the layer, so "auto" has covered them
        forms = [form for form in forms if form["mode"] not in ("area", "nearest-exact")]

    def forward(x, like):
        return [F.interpolate(x, like.shape[2:], **form) for form in forms]

    largest = (1, 1, 128, 128, LONGEST) if rank == 3 else (1, 1, *[LONGEST] * rank)
    shapes = {"min_shapes": [(1,) * (rank + 2)] * 2, "max_shapes": [largest] * 2}
    converted = convert(forward, *(torch.ones(1, 1, *[n] * rank) for n in (9, 14)), resize=resize, **shapes)
    if HAS_GPU:
        scratch = converted.engine.device_memory_size / (4 * torch.Size(largest).numel())
        print(f"scratch memory: {scratch:.1f} of the largest tensor")
        assert scratch <= 32 * len(forms)  # a dense matrix would be thousands
    call, is_blend = runner(converted), torch.tensor(["nearest" not in form["mode"] for form in forms])
    for label, trials in (("to 128", short_shapes(rank)), (f"to {LONGEST}", list(long_shapes(rank)))):
        errors = []
        for source, target in trials:
            x = torch.rand(1, 1, *source, device=DEVICE)  # the values' range is 1
            got = torch.cat(call(x, x.new_empty(1, 1, *target)))
            errors.append((got - torch.cat([eager(x, target, form) for form in forms])).abs().flatten(1).amax(1))
        errors = torch.stack(errors).cpu()
        print(label, [f"{error:.1e}" for error in errors.amax(0).tolist()])
        # Beyond 128, one more rounding of a float32 coordinate shows.
        bounds = torch.tensor([1e-5 if max(source) <= 128 else max(source) * 2.0**-22 for source, _ in trials])
        failures = (~(errors <= bounds[:, None] * is_blend)).nonzero().tolist()
        assert not [(trials[trial], forms[form], float(errors[trial, form])) for trial, form in failures[:20]]
