"""The demo as a user runs it, with Hugging Face out of reach."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import demo
from resnet_segmenter import ResNetSegmenter
from support import HAS_GPU, floats


@pytest.mark.models
def test_the_demo_falls_back_to_seeded_weights_and_says_so(tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    printed = subprocess.check_output([sys.executable, demo.__file__, "--output", tmp_path], env=offline, text=True)
    assert "the weights are seeded" in printed
    assert ("Running each engine on" if HAS_GPU else "the reference evaluator") in printed
    for name in ("shifted masks", "wrong coordinate rule", "refused outright"):
        ours, defaults = map(float, re.search(rf"{name} +(\S+) +(\S+)", printed).groups())
        assert ours < 1e-5 < 0.1 < defaults
    for name in ("blank masks", demo.REAL_MODEL):
        ours, defaults = map(float, re.search(rf"{name} +(\S+)% of labels +(\S+)%", printed).groups())
        assert ours < 0.1 < 10 < defaults
    assert re.search(r"nearest between transposes +0.0e\+00", printed)
    assert bytes(torch.load(tmp_path / "resnet18.pth")["engine"]) == (tmp_path / "resnet18.engine").read_bytes()
    assert Image.open(tmp_path / "masks.png").width == 4 * demo.PHOTO_SIZE[0]


def test_a_photograph_that_cannot_be_read(tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo.main(["--image", str(tmp_path / "missing.jpg")])
    assert "missing.jpg" in capsys.readouterr().err


GREY = np.tile(np.arange(256, dtype=np.uint8), (64, 1))


def photo_from(image, path, **options):
    image.save(path, **options)
    return np.asarray(demo.read_photo(path))


@pytest.mark.parametrize(
    "name, make",
    [
        *[(f"a.{kind}", lambda: Image.fromarray(GREY.astype(np.uint16) * 257)) for kind in ("png", "tif", "pgm")],
        (
            "a.tif",
            lambda: Image.frombytes("I;16B", (256, 64), (GREY.astype(">u2") << 8 | GREY).astype(">u2").tobytes()),
        ),
        *[("a.png", lambda mode=mode: Image.fromarray(GREY).convert(mode)) for mode in ("L", "LA", "P", "RGBA")],
        ("a.tif", lambda: Image.fromarray(GREY).convert("CMYK")),
    ],
)
def test_a_photograph_is_the_same_in_any_mode(name, make, tmp_path):
    wanted = photo_from(Image.fromarray(GREY).convert("RGB"), tmp_path / "clean.png")
    assert wanted.std() > 10 and np.array_equal(photo_from(make(), tmp_path / name), wanted)


def test_clear_pixels_are_white(tmp_path):
    assert photo_from(Image.new("RGBA", (8, 8), (9, 9, 9, 0)), tmp_path / "a.png").min() == 255
    for dtype in (np.uint8, np.uint16):
        assert photo_from(Image.fromarray(np.full((8, 8), 9, dtype)), tmp_path / "a.png", transparency=9).min() == 255


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_with_no_white_level_are_refused(dtype, tmp_path, capsys):
    Image.fromarray(GREY.astype(dtype)).save(tmp_path / "depth.tif")
    with pytest.raises(SystemExit):
        demo.main(["--image", str(tmp_path / "depth.tif")])
    assert "depth.tif cannot be used: its pixels are 32-bit" in capsys.readouterr().err


def test_the_demos_resnet_is_timms():
    original, ours = pytest.importorskip("timm").create_model("resnet18", zero_init_last=False), ResNetSegmenter()
    ours.load_state_dict(original.state_dict())
    x = floats(1, 3, 64, 96)
    torch.testing.assert_close(ours.eval().scores(x).mean((2, 3)), original.eval()(x), rtol=1e-4, atol=1e-4)
