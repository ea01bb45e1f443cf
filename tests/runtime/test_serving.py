"""What is written for Triton and DeepStream. .ci/test_triton.py gives the repository to a real Triton."""

import configparser
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from support import convert, floats, on_device, runner
from torch2trt import TRTModule
from torch2trt._ir.limits import Limit
from torch2trt._ir.sizes import _FUNCTIONS
from torch2trt._runtime.export.triton import checked_model
from torch2trt.trt_module import engine_of, module_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX", "ignore:In Triton")
TUNING = '# tuned: { "größe\ninstance_group [ { count: 2 } ]\nparameters { key: "a#" value: { string_value: "}" } }\n'


@pytest.fixture(scope="module")
def classifier():
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.ReLU(), nn.Flatten())
    return convert(model, floats(2, 3, 4, 4), max_batch_size=8, input_names=["image"], output_names=["scores"])


@pytest.fixture(scope="module")
def centring():
    return convert(lambda x: x - x.mean(0), floats(2, 3, 4, 4), max_batch_size=8)


def changed(converted, **fields):
    engine = engine_of(converted)
    return module_of(replace(engine, signature=replace(engine.signature, **fields)))


def up_to(converted, batch):
    (port,) = engine_of(converted).signature.inputs
    return changed(converted, inputs=[replace(port, max_shape=(batch, *port.max_shape[1:]))])


def config_in(folder):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    text_format = pytest.importorskip("google.protobuf.text_format")
    return text_format.Parse((folder / "config.pbtxt").read_text("utf-8"), schema.ModelConfig())


def batching_in(folder):
    config = config_in(folder)
    assert config.HasField("dynamic_batching") == bool(config.max_batch_size)
    return config.max_batch_size


def manifest_in(folder):
    return json.loads((folder / "manifest.json").read_text())


def edit(folder, old, new):
    text = (folder / "config.pbtxt").read_text("utf-8")
    assert old in text
    (folder / "config.pbtxt").write_text(text.replace(old, new), "utf-8")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_independent_rows_are_batched_also_from_a_checkpoint(classifier, tmp_path):
    classifier.save(tmp_path / "saved.pth")
    for name, module in {"new": classifier, "loaded": TRTModule.load(tmp_path / "saved.pth")}.items():
        folder = module.export(tmp_path, triton=name)
        assert (batching_in(folder), config_in(folder).input[0].dims) == (8, [3, 4, 4])


def test_rows_that_mix_flags_and_unproven_checkpoints_are_not(classifier, centring, tmp_path):
    flagged = convert(nn.Embedding(5, 2), torch.tensor([[1], [2]]), max_batch_size=8)
    reasons = {r"x - x.mean\(0\)": centring, "one flag for the whole batch": flagged}
    reasons["does not record"] = changed(classifier, mixes_rows=None)
    for number, (reason, module) in enumerate(reasons.items()):
        with pytest.warns(UserWarning, match=f"(?s)will not join requests.*{reason}"):
            folder = module.export(tmp_path, triton=str(number))
        assert (batching_in(folder), config_in(folder).input[0].dims[0]) == (0, -1)


def test_a_model_with_state_is_not(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    with pytest.warns(UserWarning, match="has state"):
        assert batching_in(convert(Counter(), floats(2, 3), max_batch_size=4).export(tmp_path, triton="m")) == 0


@pytest.mark.parametrize("tuning", [TUNING, TUNING.replace("\n", "\r\n")])
def test_exporting_again_adds_a_version_and_keeps_the_edits(classifier, tmp_path, tuning):
    folder = classifier.export(tmp_path, triton="m")
    edit(folder, "dynamic_batching {}", f"dynamic_batching {{ max_queue_delay_microseconds: 50 }}\n{tuning}")
    edited = (folder / "config.pbtxt").read_bytes()
    classifier.export(tmp_path, triton="m")
    assert (folder / "config.pbtxt").read_bytes() == edited
    up_to(classifier, 16).export(tmp_path, triton="m")
    assert (folder / "config.pbtxt").read_bytes() == edited.replace(b"max_batch_size: 8", b"max_batch_size: 16")
    edit(folder, "max_batch_size: 16", "max_batch_size: 4")
    classifier.export(tmp_path, triton="m")
    assert batching_in(folder) == 4
    assert sorted(path.parent.name for path in folder.glob("*/model.plan")) == ["1", "2", "3", "4"]
    assert manifest_in(folder)["engine"] == "4/model.plan"


@pytest.mark.filterwarnings("ignore:Triton will not join")
def test_no_version_that_mixes_rows_is_ever_under_a_batching_config(classifier, centring, tmp_path):
    folder = classifier.export(tmp_path, triton="m")
    edit(folder, "max_batch_size: 8\n", f"max_batch_size: 8\n{TUNING}")
    assert batching_in(centring.export(tmp_path, triton="m")) == 0
    assert [x.name for x in config_in(folder).input] == ["input_0"] and config_in(folder).instance_group[0].count == 2
    with pytest.warns(UserWarning, match="Version 2 may mix rows"):
        assert batching_in(classifier.export(tmp_path, triton="m")) == 0
    shutil.rmtree(folder / "2")
    assert batching_in(classifier.export(tmp_path, triton="m")) == 8


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("dynamic_batching {}", "dynamic_batching { preferred_batch_size: 4 }", "your edit of dynamic_batching"),
        ("max_batch_size: 8", "max_batch_size: 4", "your edit of max_batch_size"),
        ("dynamic_batching {}", "dynamic_batching {", "line 14 does not start a whole field"),
    ],
)
def test_an_edit_that_does_not_fit_stops_the_export(classifier, centring, tmp_path, old, new, message):
    edit(classifier.export(tmp_path, triton="m"), old, new)
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match=message):
        centring.export(tmp_path, triton="m")
    assert files_in(tmp_path) == before


@pytest.mark.filterwarnings("ignore:Triton will not join")
def test_batching_that_the_user_turned_on_is_kept_with_a_warning(centring, tmp_path):
    edit(centring.export(tmp_path, triton="m"), "max_batch_size: 0", "max_batch_size: 2")
    with pytest.warns(UserWarning, match="Your config.pbtxt lets Triton join"):
        assert config_in(centring.export(tmp_path, triton="m")).max_batch_size == 2


def test_a_model_of_the_users_is_not_taken_for_the_checked_one(classifier, tmp_path):
    (tmp_path / "m_checked").mkdir()
    (tmp_path / "m_checked" / "config.pbtxt").write_text('backend: "python"')
    with pytest.raises(FileExistsError, match="m_checked"):
        classifier.export(tmp_path, triton="m")
    assert not (tmp_path / "m").exists()
    assert manifest_in(classifier.export(tmp_path, triton="m", triton_checks=False))["triton"]["checked_model"] is None


def test_a_models_folder_is_not_taken_for_a_plain_export_or_a_repository(classifier, tmp_path):
    edit(classifier.export(tmp_path, triton="m"), "dynamic_batching {}", f"dynamic_batching {{}}\n{TUNING}")
    folder = classifier.export(tmp_path, triton="m")
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="is a model of a Triton repository"):
        classifier.export(folder)
    with pytest.raises(ValueError, match="Give its parent"):
        classifier.export(folder, triton="m")
    assert files_in(tmp_path) == before


def test_a_checked_model_that_is_left_behind_gets_a_warning(classifier, tmp_path):
    classifier.export(tmp_path, triton="m")
    with pytest.warns(UserWarning, match="m_checked has no version 2, so it still calls version 1"):
        classifier.export(tmp_path, triton="m", triton_checks=False)


def test_the_checked_model_fails_a_bad_request_alone_and_joins_the_rest(classifier, tmp_path):
    with pytest.warns(UserWarning, match="does not test the limits on values. Send requests to m_checked"):
        classifier.export(tmp_path, triton="m")
    assert batching_in(tmp_path / "m_checked") == 8
    manifest, run, batches = manifest_in(tmp_path / "m_checked" / "1"), runner(classifier), []

    def engine(inputs):
        batches.append(len(inputs["image"]))
        return {"scores": run(on_device(torch.tensor(inputs["image"]))).cpu().numpy()}

    calls = [{"image": floats(rows, 3, 4, 4).numpy()} for rows in (2, 1, 3, 1)]
    calls[1]["image"][0, 0, 0, 0], calls[3]["image"][0, 0, 0, 0] = np.nan, -3e38
    found = checked_model.answers(manifest, calls, engine)
    assert batches == [5] and "image holds nan" in str(found[1]) and "may overflow" in str(found[3])
    for number in (0, 2):
        np.testing.assert_allclose(found[number]["scores"], engine(calls[number])["scores"], atol=1e-5)


def test_the_checked_model_knows_every_operator_of_a_condition():
    assert {*checked_model._OPERATORS, "and", "or"} == _FUNCTIONS.keys()


def nvinfer_in(folder):
    parser = configparser.ConfigParser()
    parser.read(folder / "nvinfer.txt")
    return parser["property"]


def test_nvinfer_scales_pixels_as_stated(classifier, tmp_path):
    mean = np.array([0.485, 0.456, 0.406])
    found = nvinfer_in(
        classifier.export(tmp_path, deepstream={"scale": 1 / 255, "mean": mean, "std": 0.25, "bgr": True})
    )
    pixels, offsets = np.array([0, 100, 255]), np.array(found["offsets"].split(";"), float)
    np.testing.assert_allclose(float(found["net-scale-factor"]) * (pixels - offsets), (pixels / 255 - mean) / 0.25)
    assert [found[key] for key in ("batch-size", "infer-dims", "model-color-format")] == ["8", "3;4;4", "1"]
    assert (tmp_path / found["model-engine-file"]).is_file() and "NOT RUN" in (tmp_path / "nvinfer.txt").read_text()


def test_frames_that_would_mix_go_one_at_a_time(centring, tmp_path):
    assert nvinfer_in(centring.export(tmp_path, deepstream={"scale": 1}))["batch-size"] == "1"


@pytest.mark.parametrize(
    "fields, scaling, message",
    [
        ({}, True, "A scaling is like"),
        ({}, {"scale": 0}, "A scaling is like"),
        ({}, {"scale": 1, "mean": [1, 2]}, "2 numbers, but the image has 3"),
        ({}, {"scale": 1, "std": [1, 2, 3]}, "one factor for all channels"),
        ({"limits": {"image": Limit(100.0)}}, {"scale": 1}, "this scaling reaches 255"),
        ({"index_sites": ["here"]}, {"scale": 1}, "flags or counts"),
        ({"output_shapes": [[2]], "mixes_rows": None}, {"scale": 1}, "axis 0 of scores"),
    ],
)
def test_what_nvinfer_would_get_wrong_is_refused(classifier, tmp_path, fields, scaling, message):
    with pytest.raises((TypeError, ValueError), match=message):
        changed(classifier, **fields).export(tmp_path, deepstream=scaling)
    assert not files_in(tmp_path)
