"""The command on the files that people have: models, samples and calibration data."""

import json
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from support import floats
from torch2trt import _trt, torch2trt
from torch2trt._cli import convert, models, samples, settings
from torch2trt._cli.outcome import Exit
from torch2trt._cli.parser import parse
from torch2trt._cli.wording import with_options
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX", "ignore:.*torch.jit.*deprecated")
X = floats(1, 3, 4, 6)
PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3) * 3
PLANES = torch.from_numpy(PIXELS).permute(2, 0, 1)[None].float()


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    made = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Softmax(1))
    torch.jit.script(made).save("script.pt")  # in training mode
    return made.eval()


@pytest.fixture
def images(tmp_path):
    library = pytest.importorskip("PIL.Image")
    (tmp_path / "images" / "cats").mkdir(parents=True)
    for name, pixels in {"2.png": PIXELS, "10.PNG": 255 - PIXELS, "cats/1.bmp": PIXELS // 2}.items():
        library.fromarray(pixels).save(tmp_path / "images" / name)
    for name in ("labels.txt", "._2.png"):
        (tmp_path / "images" / name).write_text("not an image")
    return library


def computes_like(line, model, x=X):
    found = models.load(parse(f"check {line}".split()))
    with torch.no_grad():
        return torch.allclose(found(x.to("cuda" if _trt.has_gpu() else "cpu")).cpu(), model(x), atol=1e-3)


def arguments(line):
    return settings.before_the_model(parse(f"convert script.pt -o out.pth {line}".split()))


def sample(line):
    (x,) = arguments(line)["inputs"]
    return x.cpu()


def test_torchscript_and_an_exported_program(model, command):
    torch.export.save(torch.export.export(model, (X,)), "program.pt2")
    for name in ("script.pt", "program.pt2"):
        assert computes_like(name, model)
        assert command(f"check {name} --shape 1x3x4x6 --json")["converts"]


def test_a_pickled_model_needs_to_be_trusted(model, command):
    torch.save(nn.DataParallel(model).cpu(), "whole.pt")
    assert "pass --allow-pickle" in command("check whole.pt --shape 1x3x4x6", Exit.USAGE)
    assert computes_like("whole.pt --allow-pickle", model)


def test_so_does_one_from_pickle_itself(model, command, tmp_path):
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(model))
    torch.save(model, "old.pt", _use_new_zipfile_serialization=False)
    for name in ("plain.pkl", "old.pt"):
        assert "pass --allow-pickle" in command(f"check {name} --shape 1x3x4x6", Exit.USAGE)
        assert computes_like(f"{name} --allow-pickle", model)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_plain_pickle_that_starts_with_a_tensor_is_told_from_torchs_old_format(protocol, tmp_path):
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"x": X}, protocol))
    torch.save({"x": X}, "old.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    for name in ("plain.pkl", "old.pt"):
        assert torch.equal(arguments(f"--inputs {name} --allow-pickle")["inputs"]["x"].cpu(), X)


@pytest.mark.parametrize(
    "contents, words",
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"1.0,2.0\n{", "is not from torch.save"),
    ],
)
def test_a_file_that_is_no_pickle_is_not_to_be_trusted_as_one(contents, words, command, tmp_path):
    (tmp_path / "file.pt").write_bytes(contents)
    for line in ("file.pt --shape 1x3", "script.pt --inputs file.pt", "script.pt --shape 1x3 --weights file.pt"):
        (message,) = command(f"check {line}", Exit.USAGE).splitlines()
        assert words in message and "pickle" not in message


def test_a_trainers_checkpoint_of_halved_models(model, command):
    other = nn.Sequential(nn.Conv2d(3, 4, 1), *model[1:]).half()
    torch.save({"epoch": -1, "model": model.half(), "ema": None}, "best.pt")
    torch.save({"epoch": 3, "model": other, "ema": model}, "last.pt")
    assert "--weights-key" in command("check last.pt --allow-pickle --shape 1x3x4x6", Exit.USAGE)
    for line in ("best.pt", "last.pt --weights-key ema"):
        with pytest.warns(UserWarning, match="converted as float32"):
            assert computes_like(f"{line} --allow-pickle", model.float())


def test_a_hugging_face_folder_keeps_its_head_and_a_name_is_not_downloaded(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=5)
    saved = transformers.ResNetForImageClassification(config).eval()
    saved.save_pretrained("saved")
    found = models.load(parse(["check", "saved"])).cpu()
    assert torch.equal(found(X).logits, saved(X).logits)
    assert "pass --pretrained" in command("check nobody/nothing --shape 1x3", Exit.USAGE)
    saved.save_pretrained("headless", state_dict={k: v for k, v in saved.state_dict().items() if "classifier" not in k})
    assert "would be random: classifier" in command("check headless --shape 1x3", Exit.USAGE)
    assert "Give its folder" in command("check saved/config.json --shape 1x3", Exit.USAGE)
    path = tmp_path / "saved" / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "architectures": ["OwnClassifier"]}))
    assert "would leave out classifier" in command("check saved --shape 1x3", Exit.USAGE)


@pytest.mark.parametrize(
    "save",
    [
        lambda file, x: np.save(file, x),
        lambda file, x: np.save(file, np.asfortranarray(x.astype(">f4"))),
        lambda file, x: np.save(file, x[0]),
        lambda file, x: np.save(file, np.concatenate([x, -x])),
        lambda file, x: np.savez_compressed(file, images=x.astype(np.float64)),
    ],
)
@pytest.mark.filterwarnings("ignore:Arrays of float64")
def test_arrays_as_people_save_them(save):
    with open("x.npy", "wb") as file:
        save(file, X.numpy())
    assert torch.equal(sample("--inputs x.npy --shape 1x3x4x6"), X)


def test_float64_is_kept_if_the_shape_says_so():
    np.save("x.npy", np.array([0.1]))
    assert sample("--inputs x.npy --shape 1:float64").tolist() == [0.1]


def test_several_arrays_are_arguments_by_position_or_name():
    np.savez("numbered.npz", *(np.array([number]) for number in range(11)))
    np.savez("named.npz", mask=np.ones(2, bool), ids=np.arange(2))
    assert [int(x) for x in arguments("--inputs numbered.npz")["inputs"]] == list(range(11))
    assert {k: x.dtype for k, x in arguments("--inputs named.npz")["inputs"].items()} == {
        "ids": torch.int64,
        "mask": torch.bool,
    }


def test_an_image_is_scaled_as_stated(images):
    mean = torch.tensor([0.1, 0.2, 0.3])[:, None, None]
    for typed in ("0.1,0.2,0.3", "[0.1, 0.2, 0.3]", "0.1 0.2 0.3"):
        found = sample(f"--inputs images/2.png --scale 1/255 --mean {typed} --std 0.5 --bgr")
        torch.testing.assert_close(found, (PLANES.flip(1) / 255 - mean) / 0.5)
    assert sample("--inputs images --scale 1 --shape 2x1x8x9").shape == (2, 1, 8, 9)
    assert torch.equal(sample("--inputs images --scale 1 --shape 1x4x6x3:uint8")[0], torch.from_numpy(PIXELS))


@pytest.mark.parametrize("scaling", ["--scale 255", "--scale 1/255 --mean 123.7,116.3,103.5"])
def test_a_scaling_in_other_units_gets_a_warning(scaling, images):
    with pytest.warns(UserWarning, match="multiplied by --scale"):
        sample(f"--inputs images/2.png {scaling}")


def test_linked_folders_are_entered_once(images, tmp_path):
    (tmp_path / "subset").mkdir()
    images.fromarray(PIXELS).save("subset/download.jfif", "JPEG")
    (tmp_path / "subset" / "all").symlink_to(tmp_path / "images")
    (tmp_path / "images" / "back").symlink_to(tmp_path / "subset")
    assert len(arguments("--shape 1x3x4x6 --int8 --calibration subset --scale 1")["int8_calib_dataset"]) == 4


def test_a_photograph_is_turned_upright(images):
    tags = images.Exif()
    tags[0x0112] = 6
    images.fromarray(np.rot90(PIXELS)).convert("RGBA").save("turned.png", exif=tags)
    assert torch.equal(sample("--inputs turned.png --scale 1"), PLANES)


def test_calibration_data_is_a_folder_or_a_stack(images):
    wanted = torch.cat([PLANES, 255 - PLANES, (PLANES / 2).floor()])
    np.save("stack.npy", wanted.numpy())
    torch.save(list(wanted), "list.pt")
    for source in ("--calibration images --scale 1", "--inputs stack.npy", "--calibration list.pt"):
        items = arguments(f"--shape 1..2x3x4x6 --int8 {source}")["int8_calib_dataset"]
        assert torch.equal(torch.stack([x for (x,) in items]), wanted)


def test_calibration_arrays_reach_their_own_inputs(command):
    user, item = np.zeros((3, 2), np.float32), np.ones((3, 2), np.float32)
    np.savez("named.npz", item=item, user=user), np.savez("other.npz", a=user, b=item), np.savez("bare.npz", user, item)
    for file in ("named.npz", "bare.npz"):
        items = arguments(f"--shape user=1x2 item=1x2 --int8 --calibration {file}")["int8_calib_dataset"]
        assert [x.tolist() for x in items[0]] == [[1, 1], [0, 0]]  # by sorted keys
    line = "check script.pt --int8 --calibration other.npz --shape"
    assert "named a, b, and the model's inputs user, item" in command(f"{line} user=1x2 item=1x2", Exit.USAGE)
    assert "no names to match" in command(f"{line} 1x2 1x2", Exit.USAGE)


@pytest.mark.backend
def test_calibration_data_that_a_cache_stands_in_for_gets_a_warning(command):
    np.save("x.npy", X.numpy())
    line = "convert script.pt --inputs x.npy --int8 --calibration x.npy --calibration-cache c.json -o a.pth"
    assert ["come from c.json, not from x.npy" in command(line) for _ in range(2)] == [False, True]


class Towers(nn.Module):
    def forward(self, user, item):
        return {"start": user.relu(), "end": item.relu()}


@pytest.mark.backend
@pytest.mark.parametrize(
    "given, wanted",
    [
        ("--shape user=1x2 item=1x3 --input-names u,i --output-names s,e", "u i s e"),
        ("--shape user=1x2 item=1x3 --input-names item,user --output-names e,start", "user item start e"),
        ("--inputs x.npz --shape 1x3 1x2 --input-names i,u --output-names s,e", "u i s e"),
        ("--inputs x.npz --input-names i,u --output-names start,end", "u i start end"),
        ("--inputs x.npz --shape user=1x2 item=1x3 --input-names u,i --output-names end,start", "u i start end"),
    ],
)
def test_names_go_to_their_own_keys_or_in_the_order_given(given, wanted, command):
    torch.jit.script(Towers()).save("towers.pt")
    np.savez("x.npz", item=np.ones((1, 3), np.float32), user=np.ones((1, 2), np.float32))
    facts = command(f"convert towers.pt {given} --no-plugins -o out.pth --json")
    widths = {x["name"]: x["shape"][1] for x in facts["inputs"] + facts["outputs"]}
    assert widths == dict(zip(wanted.split(), (2, 3, 2, 3)))
    assert ("--output-names gives s to 'start', e to 'end'." in facts["warnings"]) == wanted.endswith("s e")


@pytest.mark.rtx
def test_a_model_that_is_converted_afresh_gets_the_checkpoints_names():
    converted = torch2trt(Towers(), {"user": torch.ones(1, 2), "item": torch.ones(1, 3)})
    signature = engine_of(converted).signature
    again = samples.as_recorded(signature, samples.random(signature.inputs))
    assert dict(zip(again["input_names"], again["max_shapes"])) == {"user": (1, 2), "item": (1, 3)}


def test_a_model_or_a_repository_is_not_called_a_damaged_engine(command, tmp_path):
    (message,) = command("verify script.pt engine.pth", Exit.USAGE).splitlines()
    assert "is a PyTorch model" in message
    (tmp_path / "models" / "pets").mkdir(parents=True)
    (tmp_path / "models" / "pets" / "config.pbtxt").touch()
    assert "such as models/pets" in command("inspect models", Exit.USAGE)


@pytest.mark.backend
def test_from_a_file_to_a_repository_and_back(images, command, tmp_path):
    line = "convert script.pt --shape 1x3x4x6 --max-batch-size 4 --input-names image --output-names odds --no-plugins"
    assert command(f"{line} --triton pets -o models --json")["path"] == "models/pets"
    config = (tmp_path / "models" / "pets" / "config.pbtxt").read_text()
    assert all(text in config for text in ("max_batch_size: 4", '"image"', '"odds"'))
    (tmp_path / "models" / "pets" / "config.pbtxt").write_text(config + "instance_group {")
    assert "Mend or delete it" in command("convert absent.pt --shape 1x3 --triton pets -o models", Exit.USAGE)
    command(f"{line} -o pets.pth")
    assert len(command("verify pets.pth script.pt --inputs images --scale 1/255 --json")["report"]["calls"]) == 3


def test_each_option_reaches_the_function(images, command, monkeypatch):
    given = {}

    def record(model, **options):
        given.update(options, model=model)
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "torch2trt", record)
    int8 = "--int8 --calibration images --scale 1 --calibration-cache c.json --calibration-algorithm minmax"
    others = "--dla --on-gpu 0 --dla-core 1 --no-gpu-fallback --keep-float32 3 --log-level INFO --no-build-cache"
    command(f"convert script.pt --shape 1x3x4x6 -o a.pth {int8} {others}", Exit.INTERRUPTED)
    named = [given[key].name for key in ("int8_calib_algorithm", "default_device_type", "log_level")]
    assert named == ["MINMAX_CALIBRATION", "DLA", "INFO"]
    assert [kind.name for kind in given["device_types"].values()] == ["GPU"]
    wanted = {"int8_mode": True, "dla_core": 1, "gpu_fallback": False, "keep_float32": ["3"], "build_cache": False}
    assert {key: given[key] for key in wanted} == wanted and len(given["int8_calib_dataset"]) == 3


def test_a_tolerance_is_a_share_or_a_percentage(command):
    np.save("x.npy", X.numpy())
    for text, share in {"0.01": 0.01, "1%": 0.01, "0": 0, "1": 1}.items():
        assert arguments(f"--inputs x.npy --int8 --int8-tolerance {text}")["int8_tolerance"] == share
    line = "check script.pt --inputs x.npy --int8 --int8-tolerance 0"
    assert command(f"{line} --json")["converts"]


def test_profiles_give_each_inputs_range_by_its_keyword(command):
    found = arguments("--profile y=1x3 x=2 --profile y=4..8x3 x=5")["shape_profiles"]
    assert [each["min_shapes"] for each in found] == [{"x": (2,), "y": (1, 3)}, {"x": (5,), "y": (4, 3)}]
    assert command("check script.pt --profile 1x3x4x6 --profile 4..8x3x4x6 --json")["converts"]
    assert "the same inputs" in command("check script.pt --profile 1x3 --profile 1x3 2x2", Exit.USAGE)


@pytest.mark.backend
def test_an_engine_is_shown_and_verified_with_all_its_profiles(command):
    command("convert script.pt --profile 1x3x4x6 --profile 7..8x3x4x6 --no-plugins -o both.pth")
    assert "float32[1, 3, 4, 6] or float32[7..8, 3, 4, 6]" in command("inspect both.pth")
    shown = command("verify both.pth script.pt")
    assert {batch for batch in range(1, 9) if f" {batch}x3x4x6" in shown} == {1, 7, 8}


def test_the_model_is_not_replaced_by_its_engine(command):
    (message,) = command("convert script.pt --shape 1x3x4x6 -o script.pt", Exit.USAGE).splitlines()
    assert "would replace" in message


def test_messages_name_the_commands_options(command):
    assert "Pass --fp16 or --int8." in command("check script.pt --shape 1x3x4x6 --dla")
    assert "--input-names has 2" in command("check script.pt --shape 1x3x4x6 --input-names a,b", Exit.USAGE)
    assert with_options("See a/fp16_mode.py:\n  f(x, fp16_mode )") == "See a/fp16_mode.py:\n  f(x, fp16_mode )"


def test_check_gives_the_reasons_and_what_a_dla_would_take(command):
    torch.save(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.MaxPool2d(9), nn.Tanh(), nn.ReLU()), "net.pt")
    line = "check net.pt --allow-pickle --shape 1x3x9x9 --fp16 --dla --on-gpu 4"
    lines = [row.split() for row in command(line).splitlines() if row.startswith("  ")]
    assert [row[:2] for row in lines] == [["DLA", "0:"], ["DLA", "1:"], ["GPU", "2:"], ["DLA", "3:"], ["GPU", "4:"]]
    assert "the build would fail" in command(f"{line} --no-gpu-fallback", Exit.REFUSED)
    verdict = command("check torch:lgamma --shape 3 --json", Exit.REFUSED)
    assert not verdict["converts"] and "lgamma" in verdict["text"]


@pytest.mark.parametrize(
    "line, words",
    [
        ("y11.pt --shape 1x3", "y11.pt does not exist"),
        ("images/ --shape 1x3", "no config.json"),
        ("weights.pt --shape 1x3", "give this file as --weights"),
        ("x.npy --shape 1x3", "is for --inputs"),
        ("https://huggingface.co/owner/name --shape 1x3", "is an address"),
        ("script.pt --shape 1:8x3", "is not a shape"),
        ("script.pt --inputs x.npy --shape 1x4x6x3", "x.npy holds float32[1, 3, 4, 6], and the shape given"),
        ("script.pt --inputs x.npy --shape 1x3x4x6:half", "the shape given is float16"),
        ("script.pt --inputs images --scale 1 --std 0", "--std must be above 0"),
        ("script.pt --inputs absent.npy", "absent.npy does not exist"),
        ("cut.pt --shape 1x3", "damaged or truncated"),
        ("script.pt --shape 1x3 --model-arg a=1", "takes no --model-arg"),
        ("script.pt --inputs images", "--scale 1/255"),
        ("script.pt --inputs images --scale 1 --mean 0,5", "2 numbers"),
        ("script.pt --inputs images --scale 1/255 --shape 1x3x4x6:uint8", "cannot hold the scaled pixels"),
        ("script.pt --inputs images --scale 1 --shape 1x10", "1 or 3 channels"),
        ("script.pt --inputs images/._2.png --scale 1", "cannot be read as an image"),
        ("script.pt --inputs deep.png --scale 1", "more than 8 bits"),
        ("script.pt --inputs x.npy --scale 1", "--scale is for images"),
        ("script.pt --inputs cut.npy", "cannot be read as arrays"),
        ("script.pt --inputs objects.npy", "holds objects"),
        ("script.pt --shape 1x3x4x6 --int8", "--calibration"),
        ("script.pt --shape 1x3x8x8 --int8 --calibration x.npy", "x.npy holds float32[1, 3, 4, 6]"),
        ("script.pt --shape 1x3x4x6 --calibration x.npy", "no effect without --int8"),
        ("script.pt --shape 1x3x4x6 --int8-tolerance 0", "no effect without --int8"),
        ("script.pt --inputs x.npy --int8 --int8-tolerance 5", "such as 0.01 or 1%"),
        ("script.pt --inputs x.npy --int8 --int8-tolerance nan%", "such as 0.01 or 1%"),
        ("script.pt --shape 1x3x4x6 --fp16 --on-dla head", "no submodule head"),
        ("script.pt --shape 1x3x4x6 --triton a/b", "Give a plain name"),
        ("script.pt --shape 1x3x4x6 --deepstream", "--deepstream needs its scaling"),
        ("script.pt --shape 1x10 --deepstream --scale 1", "one float32 image"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(line, words, images, model, command, tmp_path):
    torch.save(model.state_dict(), "weights.pt")
    np.save("x.npy", X.numpy()), np.save("objects.npy", np.array([{}]))
    images.fromarray(np.full((2, 2), 999, np.uint16)).save("deep.png")
    for whole, cut in (("script.pt", "cut.pt"), ("x.npy", "cut.npy")):
        (tmp_path / cut).write_bytes((tmp_path / whole).read_bytes()[:-40])
    before = set(tmp_path.rglob("*"))
    (message,) = command(f"convert {line} -o out/", Exit.USAGE).splitlines()
    assert words in message and set(tmp_path.rglob("*")) == before
