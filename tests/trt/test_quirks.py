"""The table of TensorRT's quirks."""

import re
from pathlib import Path

import pytest
import torch

from cases.table import LARGE
from support import assert_matches_eager, convert, floats, layer_types
from torch2trt import _trt
from torch2trt._trt import quirks

TABLE = {name: quirk for name, quirk in vars(quirks).items() if isinstance(quirk, quirks.Quirk)}
ROOT = Path(__file__).parents[2]


def test_the_source_names_every_quirk_and_no_other():
    files = [path for folder in ("torch2trt", "converters") for path in (ROOT / folder).rglob("*.py")]
    assert {name for path in files for name in re.findall(r"quirks\.([A-Z]\w+)", path.read_text())} == set(TABLE)


def test_what_was_seen_on_8_is_worked_around_there(monkeypatch):
    monkeypatch.setattr(_trt, "has_strong_typing", lambda: False)
    assert [name for name, quirk in TABLE.items() if quirk.evidence.count("8.5") and not quirk] == []


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("ABS_GIVES_MINUS_ZERO", lambda x: x.abs()),
        ("LOSES_UNIFORM_INFINITIES", lambda x: x.masked_fill(x > 0, -torch.inf)),
        ("MISCOUNTS_CAST_BOOLS", lambda x: (x > 0).int()),
        ("SIGMOID_UNDERFLOWS_EARLY", lambda x: x.sigmoid().log()),
    ],
)
def test_a_version_that_is_free_of_one_gets_a_plainer_network(monkeypatch, name, model):
    wary = layer_types(convert(model, floats(2, 3)))
    monkeypatch.setattr(quirks, name, False)
    assert len(layer_types(assert_matches_eager(model, floats(2, 3)))) < len(wary)


@pytest.mark.rtx
def test_one_that_lays_out_dynamic_views_rightly_needs_no_copy(monkeypatch):
    model, x, shapes = lambda x: torch.cat([x, -x], 1), floats(2, 3), {"min_shapes": [(1, 3)], "max_shapes": [(4, 3)]}
    assert "IDENTITY" in layer_types(convert(model, x, **shapes))
    monkeypatch.setattr(quirks, "MISLAYS_DYNAMIC_VIEWS", False)
    assert "IDENTITY" not in layer_types(assert_matches_eager(model, x, **shapes))


@pytest.mark.rtx
def test_one_that_reduces_integers_exactly_needs_no_digits(monkeypatch):
    monkeypatch.setattr(quirks, "REDUCES_INT32_IN_FLOAT32", False)
    assert layer_types(convert(lambda x: x.amax(1), LARGE)) == ["REDUCE"]
