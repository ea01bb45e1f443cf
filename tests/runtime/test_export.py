"""Exports: the engine's file, the manifest, and Triton's model repository."""

import hashlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from support import HAS_GPU, convert, floats
from torch2trt import TRTModule, _trt
from torch2trt._runtime.engine import Engine, Platform
from torch2trt._trt.plugins import library
from torch2trt.trt_module import module_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
ODD_NAMES = ['a" }\nmax_batch_size: 8 #', "back\\slash \\042 'quote'\t", "größe 模型 😀", "{x} %s $(y)"]


@pytest.fixture(scope="module")
def labeller():
    shapes = {"min_shapes": [(1, 3, 2)], "max_shapes": [(4, 3, 9)]}
    return convert(lambda x: x.argmax(1), floats(2, 3, 5), input_names=["scores"], output_names=["labels"], **shapes)


def manifest_in(folder):
    return json.loads((folder / "manifest.json").read_text())


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def reloaded(converted):
    loaded = TRTModule()
    loaded.load_state_dict(converted.state_dict())
    return loaded


def bare(data=b"an engine", built_with=None):
    """A module whose engine is only bytes, on any machine."""
    return module_of(Engine(SimpleNamespace(serialize=lambda: data), built_with=built_with))


def parsed_config(folder):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    text_format = pytest.importorskip("google.protobuf.text_format")
    config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
    sides = [[(x.name, schema.DataType.Name(x.data_type), x.dims) for x in s] for s in (config.input, config.output)]
    return config, *sides


@pytest.fixture
def plugin_library(tmp_path, monkeypatch):
    path = tmp_path / "built.so"
    path.write_bytes(b"\x7fELF libnvinfer.so.8\0")
    monkeypatch.setenv(library.VARIABLE, str(path))
    return path


def test_an_export_is_the_plain_engine_and_its_manifest(labeller, tmp_path):
    folder = tmp_path / "new" / "folder"
    assert labeller.export(str(folder)) == folder
    assert sorted(tree(folder.parent)) == ["folder", "folder/manifest.json", "folder/model.engine"]
    engine = (folder / "model.engine").read_bytes()
    assert HAS_GPU or engine == labeller.engine.serialize()  # on a GPU, a test below runs the file instead
    platform = {"tensorrt": _trt.version(), "gpu": torch.cuda.get_device_name() if HAS_GPU else "sm_86"}
    assert manifest_in(folder) == {
        "format": "torch2trt-export",
        "format_version": 2,
        "engine": "model.engine",
        "plugins": None,
        "built_with": platform,
        "loaded_with": platform if HAS_GPU else None,
        "inputs": [
            {
                "name": "scores",
                "engine_dtype": "float32",
                "torch_dtype": "float32",
                "shape": [-1, 3, -1],
                "min_shape": [1, 3, 2],
                "opt_shape": [2, 3, 5],
                "max_shape": [4, 3, 9],
                "new_values": None,
            }
        ],
        "outputs": [
            {
                "name": "labels",
                "engine_dtype": "int64" if _trt.has_int64() else "int32",
                "torch_dtype": "int64",
                "shape": [-1, -1],
                "role": "result",
                "padded": [],
            }
        ],
        "checks": [],
        "conditions": [],
        "limits": [],
        "sha256": {"model.engine": hashlib.sha256(engine).hexdigest()},
    }


def test_a_server_under_another_user_can_read_it(tmp_path):
    (tmp_path / "usual").mkdir()
    (tmp_path / "usual" / "file").touch()
    folder = bare().export(tmp_path / "export")
    assert folder.stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert (folder / "model.engine").stat().st_mode == (tmp_path / "usual" / "file").stat().st_mode


def test_the_manifest_tells_what_trtmodule_would_do_around_the_engine(tmp_path, without_int64):
    def forward(x, counts, places):
        counts.mul_(3)
        return x[x[:, 0] > 0], x[places]

    converted = convert(forward, floats(7, 3), torch.tensor([1, 2]), torch.tensor([0, 1]))
    for number, module in enumerate([converted, reloaded(converted)]):
        manifest = manifest_in(module.export(tmp_path / str(number)))
        outputs = by_name(manifest["outputs"])
        assert {name: output["role"] for name, output in outputs.items()} == {
            "output_0": "result",
            "output_1": "result",
            "input_1_after": "written_input",
            "output_lengths": "lengths",
            "int64_magnitudes": "check",
            "indices_out_of_range": "check",
        }
        assert [x["new_values"] for x in manifest["inputs"]] == [None, "input_1_after", None]
        assert outputs["output_0"]["padded"] == [{"axis": 0, "lengths": "output_lengths", "index": 0}]
        overflow, index = manifest["checks"]
        assert (overflow["output"], overflow["below"]) == ("int64_magnitudes", 2**31 - 2**10)
        assert (index["output"], index["below"]) == ("indices_out_of_range", 1)
        assert "counts.mul_(3)" in overflow["messages"][0]
        assert any("An index is out of range" in text and "x[places]" in text for text in index["messages"])
    manifest = manifest_in(tmp_path / "0")
    outputs = by_name(manifest["outputs"])
    assert (manifest["inputs"][1]["engine_dtype"], manifest["inputs"][1]["torch_dtype"]) == ("int32", "int64")
    assert outputs["output_0"]["shape"] == [7, 3]
    assert all(outputs[check["output"]]["shape"] == [len(check["messages"])] for check in manifest["checks"])


def test_conditions_name_an_input_and_an_axis(tmp_path):
    converted = convert(lambda a, b: torch.cat([a, b], 1), floats(2, 3), floats(2, 4), max_batch_size=4)
    (condition,) = manifest_in(converted.export(tmp_path))["conditions"]
    assert condition["test"][0] == "=="
    assert sorted(condition["test"][1:]) == [["size", "input_0", 0], ["size", "input_1", 0]]
    assert "torch.cat([a, b], 1)" in condition["message"]


@pytest.mark.rtx
def test_with_no_gpu_a_checkpoints_engine_dtypes_are_not_guessed(labeller, tmp_path):
    folder = reloaded(labeller).export(tmp_path, triton="m")
    manifest = manifest_in(folder)
    (x,), (y,) = manifest["inputs"], manifest["outputs"]
    assert (x["engine_dtype"], x["shape"], x["max_shape"]) == (None, [-1, 3, -1], [4, 3, 9])
    assert (y["engine_dtype"], y["torch_dtype"], y["shape"]) == (None, "int64", None)
    assert manifest["built_with"]["gpu"] == "sm_86"
    assert parsed_config(folder)[1:] == ([("scores", "TYPE_INVALID", [3, -1])], [("labels", "TYPE_INVALID", [])])


@pytest.mark.rtx
def test_with_no_gpu_nothing_is_claimed_of_an_engine_built_elsewhere(labeller, tmp_path):
    with pytest.warns(UserWarning, match="take axis 0 for a batch"):
        folder = TRTModule(labeller.engine.serialize()).export(tmp_path, triton="m")
    manifest = manifest_in(folder)
    assert {manifest[key] for key in ("built_with", "loaded_with", "inputs", "outputs", "checks", "conditions")} == {
        None
    }
    assert (folder / "1" / "model.plan").read_bytes() == labeller.engine.serialize()
    assert parsed_config(folder)[1:] == ([], [])


@pytest.mark.gpu
def test_a_checkpoint_and_a_bare_engine_are_read_on_the_gpu(labeller, tmp_path):
    first = manifest_in(labeller.export(tmp_path / "first"))
    again = manifest_in(reloaded(labeller).export(tmp_path / "again"))
    assert {**again, "sha256": None} == {**first, "sha256": None}
    foreign = TRTModule(tmp_path / "first" / "model.engine")
    x = floats(3, 3, 7).cuda()
    assert torch.equal(foreign(x).long(), x.argmax(1))
    manifest = manifest_in(foreign.export(tmp_path / "foreign"))
    assert manifest["inputs"] == [{**first["inputs"][0], "torch_dtype": None}]
    assert manifest["outputs"] == [{**first["outputs"][0], "torch_dtype": None, "role": None}]
    assert (manifest["built_with"], manifest["loaded_with"]) == (None, first["built_with"])


def test_an_engine_built_elsewhere_is_asked_for_every_tensor(tmp_path, monkeypatch):
    tensors = {"x": ("INPUT", "HALF", (-1, 3)), "y": ("OUTPUT", "INT32", (-1,)), "z": ("OUTPUT", "FP8", (2,))}
    module = bare()
    vars(module.engine).update(
        num_io_tensors=len(tensors),
        get_tensor_name=list(tensors).__getitem__,
        get_tensor_mode=lambda name: SimpleNamespace(name=tensors[name][0]),
        get_tensor_dtype=lambda name: SimpleNamespace(name=tensors[name][1]),
        get_tensor_shape=lambda name: tensors[name][2],
        get_tensor_profile_shape=lambda name, profile: [(1, 3), (2, 3), (8, 3)],
    )
    module.output_names = ["y"]  # a program must still bind z
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Orin")
    manifest = manifest_in(module.export(tmp_path))
    assert [(x["engine_dtype"], x["min_shape"], x["max_shape"]) for x in manifest["inputs"]] == [
        ("float16", [1, 3], [8, 3])
    ]
    assert [(y["name"], y["engine_dtype"], y["torch_dtype"]) for y in manifest["outputs"]] == [
        ("y", "int32", None),
        ("z", "fp8", None),
    ]
    assert (manifest["built_with"], manifest["loaded_with"]["gpu"], manifest["checks"]) == (None, "Orin", None)
    with pytest.raises(ValueError, match="Triton cannot serve z, which is fp8"):
        module.export(tmp_path, triton="m")


def test_a_module_with_no_engine_says_so(tmp_path):
    with pytest.raises(RuntimeError, match="no engine to export"):
        TRTModule().export(tmp_path / "export")
    assert not tree(tmp_path)


def test_exporting_a_checkpoint_imports_no_capture(labeller, tmp_path):
    torch.save(labeller.state_dict(), tmp_path / "model.pth")
    program = (
        "import sys, torch, torch2trt; module = torch2trt.TRTModule();"
        "module.load_state_dict(torch.load(sys.argv[1] + '/model.pth')); module.export(sys.argv[1], triton='m');"
        "assert not {'torch2trt._capture', 'torch2trt._lower', 'torch2trt._driver.pipeline'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", program, str(tmp_path)], check=True)
    assert manifest_in(tmp_path / "m")["inputs"][0]["name"] == "scores"


def test_the_plugin_library_is_there_only_while_the_engine_needs_it(tmp_path, plugin_library):
    folder = bare(b"..Torch2trtArgmax..", Platform("TensorRT 8.5.2.2", "Xavier")).export(tmp_path / "export")
    assert (folder / manifest_in(folder)["plugins"]).read_bytes() == plugin_library.read_bytes()
    bare().export(folder)
    assert sorted(tree(folder)) == ["manifest.json", "model.engine"]
    assert manifest_in(folder)["plugins"] is None


def test_a_missing_or_unfit_plugin_library_fails_the_export(tmp_path, plugin_library):
    module = bare(b"..Torch2trtTopK..", Platform("TensorRT 10.3.0", "Orin"))
    with pytest.raises(RuntimeError, match=r"built\.so is for TensorRT 8"):
        module.export(tmp_path / "export")
    plugin_library.unlink()
    with pytest.raises(RuntimeError, match=r"needs torch2trt's plugins.*Set TORCH2TRT_PLUGINS"):
        module.export(tmp_path / "export")
    assert not tree(tmp_path)


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path, plugin_library):
    folder = bare(b"Torch2trtTopK").export(tmp_path / "export")
    own = {"notes.txt": b"mine", library.FILE_NAME: b"my own build"}
    for name, data in own.items():
        (folder / name).write_bytes(data)
    manifest = manifest_in(folder)
    manifest["sha256"]["notes.txt"] = hashlib.sha256(b"mine").hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    bare(b"new").export(folder)
    assert {**tree(folder), "manifest.json": None} == {**own, "model.engine": b"new", "manifest.json": None}


@pytest.mark.parametrize("is_after_an_export", [False, True])
@pytest.mark.parametrize(
    "name, data",
    [
        ("model.engine", b"mine"),
        ("manifest.json", b'{"name": "my web page"}'),
        ("manifest.json", b"[]"),
        ("manifest.json", b"\xff"),
        ("manifest.json", b'{"format": "torch2trt-export", "format_version": 4, "sha256": {}}'),
    ],
)
def test_a_file_of_the_users_stops_the_export(tmp_path, name, data, is_after_an_export):
    if is_after_an_export:
        bare(b"old").export(tmp_path)
    (tmp_path / name).write_bytes(data)
    before = tree(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name} .* nothing was exported"):
        bare(b"new").export(tmp_path)
    assert tree(tmp_path) == before


def test_a_file_in_the_folders_place_is_kept(tmp_path):
    (tmp_path / "model.engine").write_bytes(b"mine")
    with pytest.raises(NotADirectoryError, match="is not a folder"):
        bare().export(tmp_path / "model.engine")
    assert tree(tmp_path) == {"model.engine": b"mine"}


@pytest.mark.parametrize("is_after_an_export", [False, True])
def test_a_full_disk_leaves_things_as_they_were(tmp_path, monkeypatch, is_after_an_export):
    if is_after_an_export:
        bare(b"old").export(tmp_path / "export")
    before, room = tree(tmp_path), [None]

    def fsync(descriptor):
        if not room:
            raise OSError("No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        bare(b"new").export(tmp_path / "export")
    assert tree(tmp_path) == before


def test_an_export_that_stopped_before_its_manifest_can_be_repeated(tmp_path):
    bare(b"old").export(tmp_path)
    (tmp_path / "model.engine").write_bytes(b"new")
    bare(b"new").export(tmp_path)
    assert manifest_in(tmp_path)["sha256"] == {"model.engine": hashlib.sha256(b"new").hexdigest()}


def test_a_triton_repository(labeller, tmp_path):
    folder = labeller.export(tmp_path, triton="segmenter")
    assert folder == tmp_path / "segmenter"
    assert sorted(tree(folder)) == ["1", "1/model.plan", "config.pbtxt", "manifest.json"]
    assert manifest_in(folder)["engine"] == "1/model.plan"
    config, inputs, outputs = parsed_config(folder)
    assert (config.name, config.platform, config.max_batch_size) == ("segmenter", "tensorrt_plan", 4)
    assert inputs == [("scores", "TYPE_FP32", [3, -1])]
    assert outputs == [("labels", "TYPE_INT64" if _trt.has_int64() else "TYPE_INT32", [-1])]


def test_triton_is_given_the_engines_own_dtypes_and_every_output(tmp_path, without_int64):
    converted = convert(lambda x, at: (x[at], x.to(torch.uint8), x > 1), floats(4, 3).abs(), torch.tensor([0, 1]))
    _, inputs, outputs = parsed_config(converted.export(tmp_path, triton="m"))
    assert inputs == [("input_0", "TYPE_FP32", [4, 3]), ("input_1", "TYPE_INT32", [2])]
    assert outputs == [
        ("output_0", "TYPE_FP32", [2, 3]),
        ("output_1", "TYPE_UINT8", [4, 3]),
        ("output_2", "TYPE_BOOL", [4, 3]),
        ("indices_out_of_range", "TYPE_INT32", [1]),
    ]


def test_names_stay_plain_text(tmp_path):
    input_names, output_names = ODD_NAMES[:2], ODD_NAMES[2:]
    converted = convert(lambda a, b: (b, a), floats(2), floats(2), input_names=input_names, output_names=output_names)
    for name in (ODD_NAMES[0], *ODD_NAMES[2:]):
        folder = converted.export(tmp_path, triton=name)
        manifest = manifest_in(folder)
        assert [x["name"] for x in manifest["inputs"] + manifest["outputs"]] == ODD_NAMES
        config, inputs, outputs = parsed_config(folder)
        assert (config.name, config.max_batch_size) == (name, 0)
        assert [x[0] for x in inputs + outputs] == ODD_NAMES


@pytest.mark.parametrize("name", ["", " ", ".", "..", "../out", "a/b", "a\\b", "a\0", "{tmp}/out", "link", True, 1])
def test_a_models_name_cannot_lead_out_of_the_repository(labeller, tmp_path, name):
    repository, outside = tmp_path / "repository", tmp_path / "outside"
    repository.mkdir(), outside.mkdir()
    (repository / "link").symlink_to(outside)
    before = tree(tmp_path)
    with pytest.raises(ValueError if isinstance(name, str) else TypeError, match="name"):
        labeller.export(repository, triton=name.format(tmp=tmp_path) if isinstance(name, str) else name)
    assert tree(tmp_path) == before


def test_a_linked_version_folder_is_not_written_through(labeller, tmp_path):
    (tmp_path / "m").mkdir(), (tmp_path / "outside").mkdir()
    (tmp_path / "m" / "1").symlink_to(tmp_path / "outside")
    assert manifest_in(labeller.export(tmp_path, triton="m"))["engine"] == "2/model.plan"
    assert not tree(tmp_path / "outside")


@pytest.mark.parametrize("model, message", [(torch.sum, "is a scalar"), (lambda x: x[:0], "is always empty")])
def test_shapes_that_triton_rejects_are_refused(tmp_path, model, message):
    converted = convert(model, floats(3))
    with pytest.raises(ValueError, match=f"Triton cannot serve output_0, .*{message}"):
        converted.export(tmp_path, triton="m")
    assert not tree(tmp_path)
    assert manifest_in(converted.export(tmp_path))["outputs"][0]["shape"] == list(model(floats(3)).shape)
