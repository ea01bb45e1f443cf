"""A blend leaves the resize layer where the model or its sample shows that NaN or infinities may reach it."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Net, as_module, assert_matches_eager, assert_same, convert, floats, layer_types, on_device, runner

SOURCES = {
    "a mask": lambda x: x.masked_fill(x < 0, -inf),
    "a choice": lambda x: torch.where(x < 0, nan, x),
    "a table": lambda x: x + torch.tensor([0, 0, -inf, -inf, 0], device=x.device),
    "padding": lambda x: F.pad(x[..., 2:], (2, 0), value=inf),
    "a logarithm": lambda x: x.relu().log(),
    "an inverse": lambda x: 1 / x.relu(),
    "a division": lambda x: x / x.relu(),
    "a table with 0": lambda x: x / torch.tensor([1, 0, 0, 1, 1], device=x.device),
    "a root": lambda x: x**0.5,
    "further back": lambda x: (torch.cat([x.relu().log(), x], 1).flip(3) * 2)[:, 1:],
}
FINITE = {
    "normalised": lambda x: (x - 0.4) / 0.2,
    "by a table": lambda x: x / torch.tensor([1, 2, 3, 4, 5], device=x.device),
    "squared": lambda x: x**2,
    "compared": lambda x: x * (x.log() > 0),
    "after a product": lambda x: x.exp() @ x.mT,
}


def enlarged(x):
    return F.interpolate(x, (7, 15), mode="bilinear")


def test_a_model_that_makes_them_gets_eagers_whatever_its_sample(plugins):
    def forward(x):
        return [enlarged(source(x)) for source in SOURCES.values()]

    x = on_device(floats(1, 2, 4, 5))
    assert not any(y.isfinite().all() for y in forward(x))
    converted = convert(forward, torch.ones_like(x), plugins=plugins, verify=False)
    assert_same(runner(converted)(x), forward(x), 1e-5)
    assert [route.route for route in converted.routes] == ["plugin" if plugins else "exact-layers"] * len(SOURCES)


def test_the_route_names_the_line_that_makes_them():
    def forward(x):
        depth = 1 / x
        return enlarged(depth + 1)

    (route,) = convert(forward, floats(1, 2, 4, 5)).routes
    assert f"may come from reciprocal in {__file__} line {forward.__code__.co_firstlineno + 1}" in route.reason


def test_a_sample_that_has_them_decides_for_its_own_input():
    def forward(scores, image):
        return enlarged(scores), enlarged(image)

    inputs = on_device([SOURCES["a mask"](floats(1, 2, 4, 5)), floats(1, 2, 4, 5)])
    converted = convert(forward, *inputs, verify=False)
    assert_same(runner(converted)(*inputs), forward(*inputs), 1e-5)
    assert [route.route for route in converted.routes] == ["exact-layers", "layer"]
    assert "input_0, whose sample has them" in converted.routes[0].reason


def test_other_resizes_keep_the_layer():
    def forward(x):
        return [enlarged(source(x)) for source in FINITE.values()], F.interpolate(SOURCES["a mask"](x), (7, 15))

    assert layer_types(assert_matches_eager(forward, floats(1, 2, 4, 5))).count("RESIZE") == len(FINITE) + 1


def test_no_rewrite_moves_such_a_resize():
    def forward(x, conv):
        masked = SOURCES["a mask"](x)
        return conv(enlarged(masked)), x + F.interpolate(masked[:, :, :1, :1], (4, 5), mode="bicubic")

    model, x = as_module(Net(forward, conv=nn.Conv2d(2, 1, 1))), on_device(floats(1, 2, 4, 5))
    x[0, :, 0, 0] = -1
    converted = convert(model, torch.ones_like(x))
    got, want = runner(converted)(x), model(x)
    assert torch.equal(got[0].isfinite(), want[0].isfinite())  # a convolution's NaN is a documented difference
    assert_same(got[1], want[1], 1e-5)
    assert [route.route for route in converted.routes] == ["exact-layers"] * 2


@pytest.mark.parametrize(("resize", "between"), [("auto", nan), ("exact-layers", -inf)])
def test_only_the_argument_helps_where_nothing_shows_that_they_will_come(resize, between):
    """The layer's NaN is a documented difference."""

    def forward(x):
        return F.interpolate(x, 6, mode="linear")

    x = on_device(torch.tensor([[[0.0, -inf, -inf, 0.0]]]))
    assert forward(x)[0, 0, 2] == -inf
    converted = convert(forward, torch.ones_like(x), resize=resize)
    assert_same(runner(converted)(x)[0, 0, 2].cpu(), torch.tensor(between), 0)
