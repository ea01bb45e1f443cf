"""The `torch2trt` command. Its engines are few and shared, and the same tests run them where there is a GPU."""

import argparse
import functools
import inspect
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch2trt
from support import HAS_GPU, assert_same, floats, scorer
from torch2trt import TRTModule, _trt
from torch2trt._base.errors import Location
from torch2trt._build import probes as _probes
from torch2trt._capture.locations import call_model
from torch2trt._cli import bench, convert, doctor, machine, main, models, saved, shapes, verify
from torch2trt._cli.doctor import checks, trials
from torch2trt._cli.outcome import Exit, Failure
from torch2trt._cli.parser import parse
from torch2trt._driver import pipeline, verification
from torch2trt._ir.limits import Limit
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
MODELS = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.head = nn.Linear(3, width)

    def forward(self, x):
        scores = self.head(x)
        return {"scores": scores, "label": scores.argmax(1)}

class Sized(Net):
    def __init__(self, width):
        super().__init__(width)

class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Linear(3, 3)

def make():
    return Net()

def broken():
    return nn.Linear(3, "four")

def masked(x, scale=None, *, keep):
    return torch.where(keep, x, -x)

def unsupported(x):
    return x.lgamma()

ready, number = Net(), 3
"""
NOISY = """\
import atexit, ctypes, os
print("from Python"), os.write(1, b"from a descriptor"), ctypes.CDLL(None).puts(b"from C")
atexit.register(print, "at exit")
"""
CONVERT = "convert mine:Net --shape 1..2..4x3 --no-plugins"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder, with their models, weights and one checkpoint."""
    folder = tmp_path_factory.mktemp("project")
    files = {"mine": MODELS, "noisy": NOISY, "unparsed": "x = (1,\ny = 2\n", "needy": "import absent_package\n"}
    for name, text in {**files, "quitter": "raise SystemExit(1)\n"}.items():
        (folder / f"{name}.py").write_text(text)
    for seed, name in enumerate(["weights.pth", "other.pth"], 1):
        torch.manual_seed(seed)
        torch.save(torch.nn.ModuleDict({"head": torch.nn.Linear(3, 4)}).state_dict(), folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        assert main(f"{CONVERT} --weights weights.pth -o net.pth".split()) == 0
        yield folder
    del sys.modules["mine"]


@pytest.fixture
def command(project, command):
    """The same, with the models of `project` at hand."""
    return command


@pytest.fixture
def no_gpu(monkeypatch):
    _trt.library()
    monkeypatch.setattr(_trt, "has_gpu", lambda: False)


@pytest.fixture
def no_tensorrt(monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(_trt, "library", _trt.library.__wrapped__)


@pytest.fixture
def no_build(monkeypatch):
    monkeypatch.setattr(pipeline, "convert", lambda *_: pytest.fail("the conversion was started"))


@pytest.fixture
def built_already(monkeypatch, project):
    """Stands in for the build, and gives the arguments that it got."""
    given = {}
    monkeypatch.setattr(convert, "torch2trt", lambda _, **options: given.update(options) or TRTModule.load("net.pth"))
    return given


def model_of(line):
    return models.load(parse(f"convert -o unused.pth {line}".split()))


def typed(text):
    options = parse(["convert", "--shape", *text.split(), "model", "-o", "out.pth"])
    assert options.model == "model"
    return " ".join(f"{port.name}{'=' * bool(port.name)}{port}" for port in options.shape)


@pytest.mark.parametrize(
    "text",
    [
        *["1x3x224x224", "1X3X224X224", "1,3,224,224", "1*3*224*224", "1 3 224 224", "1 x 3 x 224 x 224"],
        *["(1, 3, 224, 224)", "(1,3,224,224)", "[1, 3, 224, 224]", "( 1 3 224 224 )", "1, 3, 224, 224"],
        *["torch.Size([1, 3, 224, 224])", "float32[1, 3, 224, 224]", "[(1, 3, 224, 224)]", "1x3x224x224:fp32"],
    ],
)
def test_a_shape_whole_or_split_by_the_shell(text):
    assert typed(text) == str(*shapes.parse(text)) == "float32[1, 3, 224, 224]"


@pytest.mark.parametrize(
    "text, meaning",
    [
        ("1x3 2x5:int64", "float32[1, 3] int64[2, 5]"),
        ("1x3 --shape=2x5:torch.bool", "float32[1, 3] bool[2, 5]"),
        ("(1, 3), (2, 5):half", "float32[1, 3] float16[2, 5]"),
        *[
            (text, "float32[1, 3, 8] float32[1, 10]")
            for text in ("1x3x8,1x10", "1x3x8, 1x10", "1x3x8;1x10", "1,3,8 1,10", "[[1, 3, 8], [1, 10]]", "1,3,8; 1,10")
        ],
        ("1x3:int64,1x3:uint8,2x2:bool,1,3", "int64[1, 3] uint8[1, 3] bool[2, 2] float32[1, 3]"),
        ("a=1,3,b=1x4", "a=float32[1, 3] b=float32[1, 4]"),
        ("(5,) ()", "float32[5] float32[]"),
        ("1..8x3x64-128", "float32[1..8, 3, 64..128]"),
        ("int64[1..8, 16]", "int64[1..8, 16]"),
        ("x=1x3 box=(1, 4) mask=1x3:bool", "x=float32[1, 3] box=float32[1, 4] mask=bool[1, 3]"),
    ],
)
def test_several_inputs_dtypes_and_ranges(text, meaning):
    assert typed(text) == meaning


@pytest.mark.parametrize(
    "text", ["3-224-224", "1-8", "1,3,224x224", "1x3x32x32,10", "1 3 8, 1 10", "1 3 8x8", "ids:1x8"]
)
def test_a_shape_that_may_mean_two_things(text):
    with pytest.raises(Failure, match="is ambiguous"):
        typed(text)


def test_the_usual_length_of_a_range():
    assert shapes.parse("1..8x1..2..8")[0].opt_shape == (8, 2)


@pytest.mark.parametrize("text", ["-1x3", "Nx3", "1xx3", "1x3x", "1.5x3", "0x3", "8..1x3", "1x3:float128", "(1,3", ""])
def test_what_is_no_shape(text):
    with pytest.raises(Failure, match=r"is not a shape|is no length|is not a dtype"):
        parse(["convert", "model", "-o", "out.pth", "--shape", text])


@pytest.mark.parametrize(
    "name", ["mine:Net", "mine:make", "mine:ready", "mine.py:Net", "mine:Sized --model-arg width=4"]
)
def test_a_class_a_factory_or_an_instance(project, name):
    model = model_of(f"{name} --weights weights.pth")
    assert not model.training
    assert torch.equal(model.head.weight.cpu(), torch.load("weights.pth")["head.weight"])


def test_random_weights_are_announced_and_repeatable(project):
    with pytest.warns(UserWarning, match="RANDOM WEIGHTS"):
        assert torch.equal(model_of("mine:Net").head.weight, model_of("mine:make").head.weight)


@pytest.mark.parametrize(
    "zoo, name",
    [
        ("torchvision", "squeezenet1_1"),
        ("torchvision", "torchvision.models.segmentation:lraspp_mobilenet_v3_large"),
        ("timm", "timm/mobilenetv3_small_050.lamb_in1k"),
    ],
)
def test_a_zoos_model_is_downloaded_only_when_asked(zoo, name, monkeypatch, tmp_path, project):
    pytest.importorskip(zoo)
    asked = []

    def download(*arguments, **_):
        asked.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", download)
    if zoo == "timm":
        monkeypatch.setattr("timm.models._builder.load_pretrained", download)
    with pytest.warns(UserWarning, match="RANDOM WEIGHTS"):
        assert isinstance(model_of(name), torch.nn.Module) and not asked
    if ":" not in name:
        with pytest.raises(Failure, match="no network"):
            model_of(f"{name} --pretrained")


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"model": prefixed("module.", state), "optimizer": {"state": {}}},
        lambda state: prefixed("_orig_mod.module.", state),
    ],
)
def test_weights_as_people_save_them(wrap, project, tmp_path):
    torch.save(wrap(state := torch.load("other.pth")), tmp_path / "saved.ckpt")
    assert_same(dict(model_of(f"mine:Net --weights {tmp_path}/saved.ckpt").cpu().state_dict()), dict(state), 0)


def test_safetensors_with_tied_weights(project, tmp_path):
    tied = sys.modules["mine"].Tied()
    torch.nn.init.ones_(tied.first.weight)
    pytest.importorskip("safetensors.torch").save_model(tied, str(tmp_path / "tied.safetensors"))
    assert model_of(f"mine:Tied --weights {tmp_path}/tied.safetensors").second.weight.eq(1).all()


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda state: {**state, "aux.weight": torch.ones(1)}, "Only the file has aux.weight"),
        (lambda state: {"head.weight": state["head.weight"]}, "Only the model has head.bias"),
        (lambda state: {**state, "head.bias": torch.ones(9)}, "size mismatch for head.bias"),
        (lambda state: {"ema": state, "epoch": 3}, "It has ema, epoch"),
        (lambda state: [1], "holds a list"),
        (lambda state: {"model": state, "args": argparse.Namespace()}, "--allow-pickle"),
    ],
)
def test_weights_that_do_not_fit(change, words, command, tmp_path, no_build):
    torch.save(change(torch.load("weights.pth")), tmp_path / "w.pth")
    assert words in command(f"{CONVERT} --weights {tmp_path}/w.pth -o out.pth", Exit.USAGE)


def test_a_trusted_pickle(project, tmp_path):
    torch.save({"model": (model := sys.modules["mine"].Net()), "args": argparse.Namespace()}, tmp_path / "w.pth")
    assert torch.equal(model_of(f"mine:Net --weights {tmp_path}/w.pth --allow-pickle").head.bias.cpu(), model.head.bias)


@pytest.mark.parametrize(
    "line, words",
    [
        ("", "required: command"),
        ("convert mine:Net -o out.pth", "--shape 1x3x224x224"),
        ("convert mine:Nett --shape 1x3 -o out.pth", "Did you mean Net?"),
        ("convert yours:Net --shape 1x3 -o out.pth", "There is no module yours"),
        ("convert mine:number --shape 1x3 -o out.pth", "not a model"),
        ("convert mine:Sized --shape 1x3 -o out.pth", "--model-arg width=VALUE"),
        ("convert mine:broken --shape 1x3 -o out.pth", 'mine.py line 26:\n  return nn.Linear(3, "four")'),
        ("convert unparsed:Net --shape 1x3 -o out.pth", "unparsed.py line"),
        ("convert needy:Net --shape 1x3 -o out.pth", "needy.py line 1"),
        ("convert quitter:Net --shape 1x3 -o out.pth", "quitter.py line 1"),
        ("convert mine:Net --shape 1x5 -o out.pth", "mine.py line 10"),
        ("convert mine:Net --shape x=1x3 1x3 -o out.pth", "keyword of its own"),
        (f"{CONVERT} -o out.pth --weights absent.pth", "absent.pth does not exist"),
        (f"{CONVERT} -o out.pth --weights mine.py", "is not from torch.save"),
        (f"{CONVERT} -o out.pth --target sm_1", "target"),
        (f"{CONVERT} -o out.pth --fp16 --keep-float32 tail", "tail"),
        ("verify net.pth mine:Net --shape 9x3", "float32[1..4, 3]"),
        ("verify net.pth mine:Net --shape 1x3 1x3", "takes 1 tensor"),
        ("verify net.pth mine:Net --inputs weights.pth", "converted with the arguments (x)"),
        ("convert mine:Net --shape 1000000x1000000 -o out.pth", "past the limit of 2,147,483,647 elements"),
        ("convert mine:Net --shape 1..2..1000000000x3 -o out.pth", "past the limit"),
        (f"{CONVERT} -o out.pth --weights-key ema", "no effect without --weights"),
        ("bench net.pth --runs 0", "at least 1"),
        ("inspect weights.pth", "holds no engine"),
        ("inspect mine.py", "is not a checkpoint"),
        ("inspect .", "is not a whole export"),
    ],
)
def test_a_users_mistake(line, words, command):
    assert words in command(f"{line} --json", Exit.USAGE)["error"]
    assert not Path("out.pth").exists()


@pytest.mark.parametrize(
    "output", ["absent/net.pth", "mine.py/net.pth", "net.pth/", "weights.pth", "other.pth", "mine.py", "n" * 300]
)
def test_a_bad_output_is_found_before_the_build(output, command, no_build):
    before = {path: path.read_bytes() for path in Path().glob("*.p*")}
    assert output.rstrip("/") in command(f"{CONVERT} --weights weights.pth -o {output}", Exit.USAGE)
    assert {path: path.read_bytes() for path in Path().glob("*.p*")} == before


@pytest.mark.parametrize("name", ["notes.engine", "notes.PLAN", "notes.trt", "notes.pth", "notes"])
@pytest.mark.parametrize("text", [b"my notes", b"#trt is slow today", b"xtrt notes", bytes(range(256))])
def test_a_file_is_not_replaced_for_its_name(name, text, command, no_build, tmp_path):
    (tmp_path / name).write_bytes(text)
    assert "would replace" in command(f"{CONVERT} -o {tmp_path / name}", Exit.USAGE)
    assert (tmp_path / name).read_bytes() == text


def test_a_checkpoint_that_is_read_only_or_holds_more_is_not_replaced(command, no_build, tmp_path):
    torch.save({**torch.load("net.pth"), "labels": ["cat"]}, tmp_path / "a.pth")
    assert "'labels' beside its engine" in command(f"{CONVERT} -o {tmp_path}/a.pth", Exit.USAGE)
    (tmp_path / "a.pth").write_bytes(Path("net.pth").read_bytes())
    (tmp_path / "a.pth").chmod(0o444)
    assert "read-only" in command(f"{CONVERT} -o {tmp_path}/a.pth", Exit.USAGE)


def test_a_file_that_comes_during_the_build_is_kept(command, monkeypatch, tmp_path):
    path = tmp_path / "a.engine"
    monkeypatch.setattr(convert, "torch2trt", lambda *_, **__: path.write_text("mine") and TRTModule.load("net.pth"))
    assert "would replace" in command(f"{CONVERT} -o {path}", Exit.USAGE) and path.read_text() == "mine"


@pytest.mark.parametrize("name", ["m.onnx", "M.ONNX", "m.safetensors", "manifest.json"])
def test_an_output_that_names_another_format(name, command, no_build):
    assert "a format that convert does not write" in command(f"{CONVERT} -o {name}", Exit.USAGE)


def test_an_engines_suffix_in_any_case_and_its_header(command, built_already, tmp_path):
    assert command(f"{CONVERT} -o {tmp_path}/M.ENGINE --json")["kind"] == "engine"
    file = saved.read(tmp_path / "M.ENGINE")
    assert file.kind == "engine"
    file.check_header()


@pytest.mark.parametrize(
    "spoil",
    [lambda data: b"junk", lambda data: b"", lambda data: data[:-99], lambda data: data[:8] + b"junk" * 99],
    ids=["text", "empty", "truncated", "only the start"],
)
def test_verify_refuses_what_is_no_engine_also_with_no_gpu(spoil, command, tmp_path, no_gpu, no_build):
    engine = spoil(bytes(torch.load("net.pth")["engine"]))
    (tmp_path / "junk.engine").write_bytes(engine)
    torch.save({"engine": bytearray(engine), "input_names": ["x"], "output_names": ["y"]}, tmp_path / "junk.pth")
    for name in ("junk.engine", "junk.pth"):
        assert "engine" in command(f"verify {tmp_path / name} mine:Net --shape 1x3 --json", Exit.USAGE)["error"]


def test_names_are_printed_as_text(command, tmp_path):
    name = "a\x1b[2J\nPrecision  int8\r"
    state = {"engine": torch.load("net.pth")["engine"], "input_names": [name], "output_names": ["模型"]}
    with open(tmp_path / "a\x1b\udcff.pth", "wb") as file:
        torch.save(state, file)
    text = command(f"inspect {file.name}")
    assert "\x1b" not in text and "\nPrecision  int8" not in text and repr(file.name) in text
    assert "\x1b" not in command(f"inspect {file.name}x", Exit.USAGE)


def test_a_folder_with_the_users_own_engine(command, no_build, tmp_path):
    (tmp_path / "model.engine").write_text("theirs")
    assert "would replace" in command(f"{CONVERT} -o {tmp_path}", Exit.USAGE)


def test_a_refused_model_leaves_the_old_file(command, tmp_path):
    (tmp_path / "old.pth").write_bytes(old := Path("net.pth").read_bytes())
    assert "x.lgamma()" in command(f"convert mine:unsupported --shape 3 -o {tmp_path}/old.pth", Exit.REFUSED)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_an_engine_that_differs_is_not_saved(command, monkeypatch):
    def wrong(engine):
        return lambda arguments: {
            "scores": arguments[0].new_zeros(len(arguments[0]), 4),
            "label": arguments[0][:, 0].long(),
        }

    monkeypatch.setattr(verification, "_plain_call", wrong)
    assert "differs from eager" in command(f"{CONVERT} -o out.pth", Exit.MISMATCH)
    assert not Path("out.pth").exists()


def test_ctrl_c(command, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "convert", interrupted)
    assert command(f"{CONVERT} -o out.pth --json", Exit.INTERRUPTED)["error"] == "Interrupted."


def test_the_options_reach_the_conversion(command, built_already, tmp_path):
    line = f"{CONVERT} -o {tmp_path}/a.pth --fp16 --keep-float32 a,b --keep-float32 c --resize exact-layers --no-verify"
    facts = command(f"{line} --no-widen-sums --workspace-limit 4096 --optimization-level 5 --for-profiling --json")
    wanted = {"fp16_mode": True, "keep_float32": ["a", "b", "c"], "resize": "exact-layers", "plugins": False}
    wanted.update(verify=False, widen_sums=False, min_shapes=[(1, 3)], opt_shapes=[(2, 3)], max_shapes=[(4, 3)])
    wanted.update(workspace_limit=4096, optimization_level=5, for_profiling=True)
    assert {name: built_already[name] for name in wanted} == wanted
    assert not facts["compared_with_eager"] and "RANDOM WEIGHTS" in facts["warnings"][0]


def test_nested_inputs_from_a_file(command, built_already, tmp_path):
    torch.save(inputs := [floats(2, 3), {"gain": 2, "mask": floats(2) > 0}], tmp_path / "inputs.pt")
    command(f"convert mine:Net --inputs {tmp_path}/inputs.pt --shape 1..4x3 1..4 -o {tmp_path}/a.pth")
    assert torch.equal(built_already["inputs"][1]["mask"].cpu(), inputs[1]["mask"])
    assert built_already["max_shapes"] == [(4, 3), {"gain": 2, "mask": (4,)}]


def test_ranges_find_a_files_tensors_by_name(command, built_already, tmp_path):
    torch.save({"x": floats(2, 3), "keep": floats(2, 3) > 0}, tmp_path / "inputs.pt")
    command(f"convert mine:masked --inputs {tmp_path}/inputs.pt --shape x=1..4x3 keep=1..9x3 -o {tmp_path}/a.pth")
    assert built_already["max_shapes"] == {"x": (4, 3), "keep": (9, 3)}


@pytest.mark.parametrize("output, kind", [("a.pth", "checkpoint"), ("a.engine", "engine"), ("a/", "export")])
@pytest.mark.backend
def test_each_kind_of_file_is_written_inspected_and_verified(
    output, kind, command, built_already, tmp_path, monkeypatch
):
    path = f"{tmp_path}/{output}"
    for _ in range(2):  # over its own earlier output too
        assert command(f"{CONVERT} -o {path} --json")["kind"] == kind
    facts = command(f"inspect {path} --json")
    assert facts["kind"] == kind and facts["engine_bytes"] > 1000
    assert (facts["not_loaded_because"] is None) == HAS_GPU
    assert ("input_0: float32[1..4, 3]" in command(f"inspect {path}")) == (HAS_GPU or kind != "engine")
    monkeypatch.setattr(convert, "torch2trt", torch2trt.torch2trt)
    facts = command(f"verify {path} mine:Net --weights weights.pth --shape 3x3 --json")
    assert facts["agrees"] and facts["saved_engine_was_run"] == HAS_GPU


@pytest.mark.parametrize("output", ["a.pth", "a.engine", "a/"])
def test_limits_are_shown_and_a_plain_engine_warns_of_them(output, command, monkeypatch, tmp_path):
    engine_of(module := TRTModule.load("net.pth")).signature.limits = {"input_0": Limit(500.0, ("nan",))}
    monkeypatch.setattr(convert, "torch2trt", lambda *_, **__: module)
    text, shown = command(f"{CONVERT} -o {tmp_path}/{output}"), "input_0: up to 500 in magnitude or nan"
    assert shown in text and ("has checks to make" in text) == (output == "a.engine")
    assert (shown in command(f"inspect {tmp_path}/{output}")) == (output != "a.engine")


@pytest.mark.backend
def test_verify_says_what_it_ran(command):
    assert ("THE SAVED ENGINE WAS NOT RUN" in command("verify net.pth mine:Net --weights weights.pth")) != HAS_GPU


@pytest.mark.gpu
def test_verify_finds_other_weights(command):
    assert not command("verify net.pth mine:Net --weights other.pth --json", Exit.MISMATCH)["agrees"]


@pytest.mark.rtx
def test_verify_finds_another_models_checkpoint_with_no_gpu(command):
    text = command("verify net.pth mine:Net --model-arg width=5", Exit.MISMATCH)
    assert "it gives int64[?], float32[?, 4], and the model int64[?], float32[?, 5]" in text


@pytest.mark.rtx
@pytest.mark.backend
def test_verify_finds_a_wrong_converter(command):
    @torch2trt.tensorrt_converter("torch.Tensor.argmax")
    def least(ctx):
        best = ctx.network.add_topk(ctx.method_args[0]._trt, torch2trt.trt.TopKOperation.MIN, 1, 2)
        squeeze = ctx.network.add_shuffle(best.get_output(1))
        squeeze.reshape_dims = (-1,)
        ctx.method_return._trt = squeeze.get_output(0)

    assert not command("verify net.pth mine:Net --json", Exit.MISMATCH)["agrees"]


@pytest.mark.parametrize("inputs", ["", "--shape 2x3"])
def test_verify_with_a_model_that_fails(inputs, command):
    assert "NotImplementedError" in command(f"verify net.pth torch.nn:Module {inputs}", Exit.USAGE)


def test_an_error_in_a_model_with_no_line_of_the_users_is_still_the_users(monkeypatch):
    monkeypatch.setattr(models, "_line_of", lambda error: Location())
    with pytest.raises(Failure, match="NotImplementedError"), models.users_code("Verifying", and_ours=True):
        call_model(torch.nn.Module(), [])


def test_a_plain_engines_outputs_are_put_in_the_models_order():
    names = ["x_after", "output_10", "output_2", "output_0"]
    assert sorted(names, key=saved._place_of) == ["output_0", "output_2", "output_10", "x_after"]


@pytest.mark.parametrize("line", ["net.pth mine:Net", "net.pth mine:Net --shape 3x3"])
def test_verify_takes_the_files_own_engine_on_a_gpu(line, command, monkeypatch, no_build):
    def report(model, module, inputs):
        assert module.network is None and (inputs is None or inputs[0].shape == (3, 3))
        return type("Report", (), {"__bool__": lambda _: False, "to_dict": lambda _: {"calls": [{"skipped": ""}]}})()

    monkeypatch.setattr(verify, "_trt", SimpleNamespace(has_gpu=lambda: True))
    monkeypatch.setattr(saved.Saved, "load", lambda file: file.engine.signature)
    monkeypatch.setattr(verify, "verify", report)
    assert command(f"verify {line} --json", Exit.MISMATCH)["saved_engine_was_run"]


@pytest.mark.backend
def test_a_function_with_keyword_inputs(command, tmp_path):
    command(f"convert mine:masked --shape x=1..4x3 keep=3:bool -o {tmp_path}/a.pth")
    assert "keep: bool[3]" in command(f"inspect {tmp_path}/a.pth")
    for inputs in ("", "--shape x=2x3 keep=3"):
        assert command(f"verify {tmp_path}/a.pth mine:masked {inputs} --json")["agrees"]


@pytest.mark.parametrize("version", [0.4, 0.5, 4, 5])
def test_inspect_needs_neither_tensorrt_nor_the_newest_format(version, command, tmp_path, no_gpu, no_tensorrt):
    state = torch.load("net.pth")
    if version < 1:
        state = {key: state[key] for key in (scorer.UPSTREAM_04_KEYS if version == 0.4 else scorer.UPSTREAM_05_KEYS)}
    else:
        state["format_version"] = version
    torch.save(state, tmp_path / "old.pth")
    text = command(f"inspect {tmp_path}/old.pth")
    assert ("NVIDIA's" if version < 1 else f"format {version}") in text
    assert ("output_1" if version < 1 else "output_0: int64") in text
    assert ("float32\n" in text.partition("Inputs")[0]) == (version >= 4)


def test_damaged_files(command, tmp_path):
    (tmp_path / "cut.pth").write_bytes(Path("net.pth").read_bytes()[:-100])
    assert "truncated" in command(f"inspect {tmp_path}/cut.pth", Exit.USAGE)
    (TRTModule.load("net.pth").export(tmp_path / "a") / "model.engine").write_text("changed")
    assert "checksum" in command(f"inspect {tmp_path}/a", Exit.USAGE)


def test_a_model_too_large_for_the_cpu_is_a_lack_of_memory(command):
    assert "not enough memory" in command(f"{CONVERT} --model-arg width={2**55} -o out.pth", Exit.UNAVAILABLE)


def test_bench_needs_a_gpu(command, no_gpu):
    assert "needs a GPU" in command("bench net.pth", Exit.UNAVAILABLE)


@pytest.mark.parametrize("line", [f"{CONVERT} -o out.pth", "verify net.pth mine:Net"])
def test_without_tensorrt(line, command, no_tensorrt):
    assert "pip install tensorrt" in command(line, Exit.UNAVAILABLE)


def test_bench_leaves_out_the_warm_up(command, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(machine, "need_gpu", lambda purpose: None)
        monkeypatch.setattr(saved.Saved, "load", lambda file: file.engine.signature)
        monkeypatch.setattr(TRTModule, "forward", lambda module, x: engine_of(module).signature.check_shapes([x.shape]))
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "a GPU")
    seconds = [9, 9, 1, 2, 3, 9, 9, 4, 6, 8]
    ticks = iter([tick for length in seconds * 2 for tick in (0, length)])
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    line = "bench net.pth mine:Net --weights weights.pth --warmup 2 --runs 3"
    facts = command(f"{line} --json")
    assert facts["inputs"] == ["float32[2, 3]"] and facts["speedup"] == 3
    wanted = {"min": 1000, "p50": 2000, "p90": 2800, "p99": 2980, "max": 3000, "mean": 2000}
    assert facts["milliseconds"]["engine"] == pytest.approx(wanted)
    text = command(f"{line} --shape 4x3")
    assert "float32[4, 3]" in text and "3.00 times as fast" in text


def test_json_is_alone_on_stdout(project):
    """In a process of its own, for what is printed at exit."""
    line = [sys.executable, "-m", "torch2trt", "--json", "convert", "noisy:Net", "--shape", "1x3", "-o", "out.pth"]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(torch2trt.__file__).parents[1]), *sys.path])}
    result = subprocess.run(line, env=variables, capture_output=True, text=True)
    assert result.returncode == json.loads(result.stdout)["exit_code"] == Exit.USAGE
    assert all(words in result.stderr for words in ("from Python", "from a descriptor", "from C", "at exit"))


@pytest.mark.parametrize("is_jetson", [False, True])
def test_doctor_says_what_to_install(is_jetson, command, no_gpu, no_tensorrt, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_TEGRA_RELEASE", tmp_path / "release")
    monkeypatch.setattr(machine.platform, "release", lambda: "5.10")
    if is_jetson:
        (tmp_path / "release").write_text("# R35 (release), REVISION: 4.1, GCID: 1, BOARD: t186ref")
    text = command("doctor", Exit.UNAVAILABLE)
    assert str(torch.__version__) in text and "were not run" in text
    assert ("Jetson Linux 35.4.1" in text) == ("apt install nvidia-jetpack" in text) == is_jetson
    assert ("pip install tensorrt" in text) != is_jetson


def test_the_report_names_no_user(monkeypatch):
    monkeypatch.setenv("HOME", "/data/some one")
    monkeypatch.setattr(doctor.getpass, "getuser", lambda: "nvidia")
    text = "/data/some one/a.py, /home/other/b.py, /mnt/nvidia_env/c.so: apt install nvidia-jetpack"
    assert doctor.anonymous(text) == "~/a.py, ~/b.py, /mnt/USER_env/c.so: apt install nvidia-jetpack"


def test_doctor_outlives_a_trial_that_fails_or_kills_its_process(command, monkeypatch):
    parts = {**machine.described()[0], "gpu": "a GPU"}
    monkeypatch.setattr(machine, "described", lambda: (parts, []))
    probes = {"raises": functools.partial(open, Path.home() / "absent"), "dies": functools.partial(os._exit, 9)}
    monkeypatch.setattr(trials, "of_probes", lambda: probes)
    failures = {
        "agrees": functools.partial(tuple, [True, ""]),
        "differs": functools.partial(tuple, [False, "by a lot"]),
    }
    monkeypatch.setattr(trials, "of_failures", lambda: failures)
    monkeypatch.setattr(checks, "by_name", dict)
    text = " ".join(command("doctor", Exit.MISMATCH).split())
    assert "failures: 1 of 2 ok ok agrees WRONG differs by a lot" in text
    assert "ERROR raises FileNotFoundError" in text and "'~/absent'" in text
    assert "ERROR dies The process died: exit code 9" in text


def test_doctor_knows_every_kind_of_probe():
    claims = [trial.args[0] for trial in pickle.loads(pickle.dumps(trials.of_probes())).values()]
    tried = {getattr(claim.probe, "func", claim.probe) for claim in claims}
    families = [module for name, module in sys.modules.items() if name.startswith("torch2trt.converters.")]
    routes = trials.plugin_routes
    of_plugins = routes, routes.nms_probe, routes.layer_probe  # these are counted below
    members = [f for module in families if module not in of_plugins for f in vars(module).values()]
    makers = {f for f in members if inspect.isfunction(f) and f.__annotations__.get("return") == "Probe"}
    assert makers and makers <= tried
    every = [*trials.assumptions.of_layers(torch.float32), *trials.assumptions.of_layers(torch.float16)]
    kinds = list(filter(routes.runs_here, trials.KINDS.values()))
    assert len(claims) == len(every) + len(kinds) * bool(trials._plugins_digest())  # no two share a name


def test_a_renewed_verdict_replaces_the_saved_one(monkeypatch, empty_cache):
    monkeypatch.setattr(_probes, "_verdicts", {})
    empty_cache("probes")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "a GPU")
    trial = next(iter(trials.of_probes().values()))
    for verdict in (True, False):
        monkeypatch.setattr(_probes, "holds", lambda *_, verdict=verdict, **__: verdict)
        assert trial()[0] is verdict
    _probes._verdicts.clear()
    with pytest.warns(UserWarning, match="slower, exact route"):
        assert _probes.first_doubt(SimpleNamespace(is_for_this_gpu=True), trial.args)


@pytest.mark.backend
def test_a_failure_as_doctor_tries_it():
    assert trials.of_failures()["wrong coordinate rule"]() == (True, "by way of: layer")


@pytest.mark.gpu
def test_doctor_on_the_gpu(command, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # for its other process
    probes, failures = dict([*trials.of_probes().items()][:2]), dict([*trials.of_failures().items()][1:2])
    monkeypatch.setattr(trials, "of_probes", lambda: probes)
    monkeypatch.setattr(trials, "of_failures", lambda: failures)
    monkeypatch.setattr(checks, "by_name", dict)
    facts = command("doctor --json")
    assert [result["status"] for result in facts["probes"] + facts["failures"]] == ["ok"] * 3
