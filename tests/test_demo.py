"""The demo as a user runs it, with Hugging Face out of reach."""

import os
import re
import subprocess
import sys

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


def test_the_demos_resnet_is_timms():
    original, ours = pytest.importorskip("timm").create_model("resnet18", zero_init_last=False), ResNetSegmenter()
    ours.load_state_dict(original.state_dict())
    x = floats(1, 3, 64, 96)
    torch.testing.assert_close(ours.eval().scores(x).mean((2, 3)), original.eval()(x), rtol=1e-4, atol=1e-4)
