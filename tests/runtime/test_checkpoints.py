"""Saving and loading, and what a checkpoint that cannot be loaded says."""

import contextlib
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support import DEVICE, assert_same, convert, floats
from support.released import FOLDER, FORMAT_4
from support.scorer import UPSTREAM_04_KEYS, UPSTREAM_05_KEYS, arguments, built, loaded, model, saved_and_read
from torch2trt import TRTModule, _trt
from torch2trt._cli import saved
from torch2trt._runtime import checkpoint, engine
from torch2trt._trt.plugins import library
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
OF_THE_BYTES = dict.fromkeys(["engine", "engine_size", "checksum"])  # a loaded engine may serialise differently


@pytest.fixture(scope="module")
def converted():
    return built()


def changed(state, **entries):
    """With a size and a checksum to match, so that only TensorRT can notice."""
    state = {**state, **entries}
    return {**state, "engine_size": len(state["engine"]), "checksum": checkpoint._checksum(state)}


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_a_checkpoint_has_upstreams_keys_and_a_format_version(converted):
    state = saved_and_read(converted)
    assert isinstance(state["engine"], bytearray)
    assert state["input_names"] == ["x", "offset"]
    assert state["output_names"] == ["label", "scores"]
    assert state["input_flattener"] == {"schema": [0, {"offset": 1, "gain": None}], "size": 2}
    assert state["output_flattener"] == {"schema": {"best": (0, None), "scores": 1}, "size": 2}
    assert state["format_version"] == 5


def test_a_round_trip_loses_nothing(converted):
    state = saved_and_read(converted)
    again = loaded(state)
    assert {**again.state_dict(), **OF_THE_BYTES} == {**state, **OF_THE_BYTES}
    assert engine_of(again).signature == engine_of(converted).signature


@pytest.mark.parametrize("version", [1, 2, 3])
def test_formats_before_the_first_release_are_refused(converted, version):
    with pytest.raises(RuntimeError, match=f"format version {version}.*Convert the model again"):
        loaded({**converted.state_dict(), "format_version": version})


class TestWhatTheReleaseWrote:
    @pytest.fixture(autouse=True)
    def unloaded(self, monkeypatch):
        monkeypatch.setattr(_trt, "has_gpu", lambda: False)  # its engine is a stand-in

    @staticmethod
    def assert_is_whole(module):
        again = module.state_dict()
        assert again["signature"].items() >= FORMAT_4["signature"].items()
        new = dict.fromkeys(["signature", "format_version", "checksum"])
        assert {**again, **new} == {**FORMAT_4, **new}
        assert not engine_of(module).signature.limits
        assert module.routes[0].route == "layer"

    def test_a_checkpoint(self):
        assert torch.load(FOLDER / "checkpoint.pth") == FORMAT_4
        self.assert_is_whole(TRTModule.load(FOLDER / "checkpoint.pth"))
        self.assert_is_whole(saved.read(FOLDER / "checkpoint.pth").module())
        with pytest.raises(RuntimeError, match="checksum"):
            checkpoint.read({**FORMAT_4, "input_names": ["x", "at"]}, "It")

    def test_a_pickled_module(self):
        module = torch.load(FOLDER / "module.pt", weights_only=False)
        self.assert_is_whole(module)
        assert (module.check_int64, module.note, module.network) == (False, "the user's", None)
        assert b"torch2trt._" not in pickle.dumps(module)

    def test_a_pickled_module_with_no_engine(self):
        module = torch.load(FOLDER / "empty_module.pt", weights_only=False)
        assert (module.engine, module.input_names, module.routes) == (None, ["x"], ())

    def test_a_pickled_dataset(self):
        dataset = torch.load(FOLDER / "dataset.pt", weights_only=False)
        for each in (dataset, pickle.loads(pickle.dumps(dataset))):
            assert_same(each[1], [{"x": torch.ones(1)}, 3], 0)
        assert b"torch2trt._" not in pickle.dumps(dataset)

    def test_an_export(self):
        file = saved.read(FOLDER / "export")
        assert (file.format_version, file.data) == (1, FORMAT_4["engine"])
        assert (str(file.engine.built_with), file.names.input_names) == (FORMAT_4["built_with"], ["at", "x"])


def test_a_pickle_names_no_private_module():
    converted = convert(nn.Upsample(scale_factor=2), floats(1, 1, 3))
    assert converted.routes and b"torch2trt._" not in pickle.dumps(converted)


def test_format_4_is_read_without_its_optional_entries(converted):
    state = {**converted.state_dict(), "format_version": 4}
    del state["signature"]["precision"], state["signature"]["output_shapes"]
    module = loaded(changed(state))
    assert engine_of(module).signature == replace(engine_of(converted).signature, precision=None, output_shapes=[])
    assert "output scores: float32\n  precision: not recorded" in repr(module)


def test_routes_and_index_checks_are_saved():
    x, index = floats(1, 1, 3), torch.tensor([0])
    converted = convert(lambda x, index: nn.functional.interpolate(x, 7)[index], x, index)
    again = loaded(saved_and_read(converted))
    assert again.routes == converted.routes != ()
    assert engine_of(again).signature.index_sites == engine_of(converted).signature.index_sites != []


def test_a_newer_format_says_to_upgrade(converted):
    with pytest.raises(RuntimeError, match=r"format version 7.*Upgrade torch2trt"):
        loaded({**converted.state_dict(), "format_version": 7})


def test_the_original_models_checkpoint_is_not_taken_for_an_engine():
    with pytest.raises(RuntimeError, match=r'Missing key.*"engine"'):
        loaded(nn.Linear(1, 1).state_dict())


@pytest.mark.parametrize("saved", [nn.Linear(1, 1).state_dict(), torch.zeros(2)], ids=["weights", "tensor"])
def test_load_says_that_a_file_has_no_engine(saved, tmp_path):
    torch.save(saved, tmp_path / "weights.pth")
    with pytest.raises(RuntimeError, match=r"weights\.pth holds no engine"):
        TRTModule.load(tmp_path / "weights.pth")


def test_a_lack_of_memory_is_not_called_damage(converted, tmp_path, monkeypatch):
    converted.save(tmp_path / "model.pth")
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        TRTModule.load(tmp_path / "model.pth")


def test_a_checkpoint_nested_in_a_parent(converted):
    parent = nn.ModuleDict({"head": TRTModule(), "head_norm": nn.LayerNorm(5)})
    parent.load_state_dict(saved_and_read(nn.ModuleDict({"head": converted, "head_norm": nn.LayerNorm(5)})))
    assert engine_of(parent.to(DEVICE).eval()["head"]).signature == engine_of(converted).signature


def test_loading_imports_no_stage_of_conversion(converted, tmp_path):
    torch.save(converted.state_dict(), tmp_path / "model.pth")
    program = (
        "import sys, torch, torch2trt; torch2trt.TRTModule().load_state_dict(torch.load(sys.argv[1]));"
        "print([name for name in ('_capture', '_lower', 'converters') if f'torch2trt.{name}' in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.pth"], text=True) == "[]\n"


@pytest.mark.parametrize("keys", [UPSTREAM_04_KEYS, UPSTREAM_05_KEYS], ids=["0.4", "0.5"])
def test_upstreams_checkpoints_nested_in_a_parent(converted, keys):
    state, parent = converted.state_dict(), nn.ModuleDict({"head": TRTModule()})
    parent.load_state_dict({f"head.{key}": state[key] for key in keys})
    again = saved_and_read(parent.to(DEVICE).eval()["head"])
    # Upstream's loader needs a flattener to be a dict or absent.
    assert [key for key in UPSTREAM_05_KEYS if key in again] == list(keys)
    assert all(again[key] == state[key] for key in keys[1:])


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda state: state.update(engine=state["engine"][:100]), r"is truncated: its engine has 100 of \d+ bytes"),
        (lambda state: state.update(engine=flipped(state["engine"], 999)), "is corrupted.*checksum.*Copy it again"),
        (lambda state: state.update(engine=state["engine"] + b"0"), "is corrupted.*checksum"),
        (lambda state: state["signature"]["outputs"].reverse(), "is corrupted.*checksum"),
        (lambda state: state.pop("signature"), "is corrupted.*checksum"),
        (lambda state: state.pop("checksum"), "is corrupted.*missing"),
        (lambda state: state.update(engine=None), "is corrupted.*malformed"),
        (lambda state: state.update(format_version="4"), "is corrupted.*format version"),
        (lambda state: state.update(changed(state, signature={"inputs": 1})), "is corrupted.*malformed"),
        (lambda state: state.update(format_version=7), "has format version 7"),
    ],
)
def test_a_bad_checkpoint_is_named_and_leaves_the_module_as_it_was(converted, spoil, text):
    state = saved_and_read(converted)
    module = loaded(saved_and_read(converted))
    before = dict(vars(module))
    spoil(state)
    with pytest.raises(RuntimeError, match=f"The checkpoint of head {text}"):
        nn.ModuleDict({"head": module}).load_state_dict({f"head.{key}": value for key, value in state.items()})
    assert all(value is before[name] for name, value in vars(module).items())


def test_a_corrupted_pickle_says_so(converted):
    data = pickle.dumps(converted)
    with pytest.raises(RuntimeError, match="This pickled module is corrupted"):
        pickle.loads(data.replace(b"offset", b"offsat"))


class TestFiles:
    @pytest.fixture
    def path(self, converted, tmp_path):
        converted.save(tmp_path / "model.pth")
        return tmp_path / "model.pth"

    def test_are_those_of_torch(self, converted, path):
        assert engine_of(loaded(torch.load(path))).signature == engine_of(converted).signature
        torch.save(converted.state_dict(), path)
        assert engine_of(TRTModule.load(str(path))).signature == engine_of(converted).signature

    @pytest.mark.parametrize(
        ("spoil", "text"),
        [
            (lambda data: b"", "is truncated"),
            (lambda data: data[: len(data) // 2], "is truncated"),
            (lambda data: data[:-1], "is truncated"),
            (lambda data: flipped(data, len(data) // 2), "is corrupted"),
            (lambda data: data[:64] + bytes(99) + data[163:], "is corrupted"),
            (lambda data: b"<html>Not found</html>", "is not a checkpoint"),
        ],
    )
    def test_damage_is_named(self, path, spoil, text):
        path.write_bytes(spoil(path.read_bytes()))
        with pytest.raises(RuntimeError, match=f"{text}.*Copy it again"):
            TRTModule.load(path)

    def test_an_interrupted_save_leaves_the_old_file(self, path, monkeypatch):
        def interrupt(*_):
            raise KeyboardInterrupt

        before, other = path.read_bytes(), TRTModule.load(path)
        other.input_names = ["a", "b"]
        monkeypatch.setattr(os, "replace", interrupt)
        with pytest.raises(KeyboardInterrupt):
            other.save(path)
        with pytest.raises(RuntimeError, match="no engine to save"):
            TRTModule().save(path)
        assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])

    def test_a_checkpoint_is_not_taken_for_an_engine_file(self, path):
        with pytest.raises(RuntimeError, match=r"TRTModule\.load"):
            TRTModule(path)


class TestWhereTensorRtRefuses:
    """With a stand-in for the runtime, which logs `gpu.refusal` if there is one."""

    @pytest.fixture
    def gpu(self, converted, monkeypatch):
        def deserialise(data):
            if not gpu.refusal:
                return SimpleNamespace(serialize=lambda: data, device=gpu.current)
            _trt.logger().log(_trt.library().ILogger.ERROR, gpu.refusal)

        @contextlib.contextmanager
        def device(chosen):
            before, gpu.current = gpu.current, chosen.index
            try:
                yield
            finally:
                gpu.current = before

        gpu = SimpleNamespace(refusal="", current=0, state=changed(converted.state_dict(), target=None))
        monkeypatch.setattr(engine, "_runtime", lambda _: SimpleNamespace(deserialize_cuda_engine=deserialise))
        monkeypatch.setattr(_trt, "has_gpu", lambda: True)
        monkeypatch.setattr(_trt, "version", lambda: "TensorRT 10.3.0")
        monkeypatch.setattr(_trt.library(), "init_libnvinfer_plugins", lambda *_: True)
        monkeypatch.setattr(torch.cuda, "device", device)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: gpu.current)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Orin")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 7))
        return gpu

    @pytest.mark.parametrize(
        ("built_with", "refusal", "text"),
        [
            ("TensorRT 8.5.2.2 on Orin", "no", "another TensorRT version: .* 8.5.2.2 on Orin. Convert"),
            ("TensorRT 10.3.0 on NVIDIA T4", "no", "another GPU: .* on NVIDIA T4. Convert"),
            ("TensorRT 10.3.0 on Orin", "no", "may be truncated or corrupted. Copy"),
            ("TensorRT 10.3.0 on NVIDIA T4", "Cuda Runtime (out of memory)", "The GPU is out of memory"),
            ("", "Version tag does not match", "another TensorRT version. Convert"),
            ("", "The engine plan file is generated on an incompatible device", "another GPU. Convert"),
            ("", "Magic tag does not match", "truncated or corrupted, or is for another major version"),
            ("", "getPluginCreator could not find plugin Mine version 1", "needs a plugin"),
        ],
    )
    def test_the_cause_is_named(self, gpu, built_with, refusal, text):
        module = loaded(gpu.state)
        before, gpu.refusal = dict(vars(module)), refusal
        with pytest.raises(RuntimeError, match=text) as caught:
            module.load_state_dict(changed(gpu.state, built_with=built_with))
        assert refusal in str(caught.value)
        assert all(value is before[name] for name, value in vars(module).items())

    def test_stock_plugins_are_registered_when_needed(self, gpu, monkeypatch):
        gpu.refusal = "Cannot find plugin: InstanceNormalization_TRT"
        monkeypatch.setattr(_trt.library(), "init_libnvinfer_plugins", lambda *_: setattr(gpu, "refusal", ""))
        assert loaded(gpu.state).engine.serialize() == gpu.state["engine"]

    def test_a_module_loads_onto_its_own_gpu(self, gpu):
        gpu.current = 1
        module = loaded(gpu.state)
        gpu.current = 0
        module.load_state_dict(gpu.state)
        assert (module.engine.device, engine_of(module).device.index, gpu.current) == (1, 1, 0)

    def test_upstreams_plugin_library_is_asked_for_and_named(self, gpu, monkeypatch):
        def missing(name):
            raise OSError(name)

        state, opened = changed(gpu.state, engine=bytearray(b"ftrt\0ReflectionPad2dPlugin\0")), []
        monkeypatch.setattr(_trt, "find_plugin_creator", lambda name, version: opened or None)
        monkeypatch.setattr(library.ctypes, "CDLL", missing)
        with pytest.raises(RuntimeError, match=r"libtorch2trt_plugins\.so.*convert the model again"):
            loaded(state)
        monkeypatch.setattr(library.ctypes, "CDLL", opened.append)
        assert loaded(state).engine is not None
        assert opened == ["libtorch2trt_plugins.so"]


@pytest.mark.gpu
class TestOnAGpu:
    def test_a_loaded_checkpoint_gives_eagers_result(self, converted):
        inputs = arguments(4)
        assert_same(loaded(saved_and_read(converted))(*inputs), model(*inputs), 1e-6)

    def test_upstreams_keys(self, converted):
        state, (x, extra) = converted.state_dict(), arguments(3)
        want = model(x, extra)
        new = loaded({key: state[key] for key in UPSTREAM_05_KEYS})(x, extra)
        label, scores = loaded({key: state[key] for key in UPSTREAM_04_KEYS})(x, extra["offset"])
        assert_same([new["scores"], scores], [want["scores"]] * 2, 1e-6)
        assert new["best"][0].tolist() == label.tolist() == want["best"][0].tolist()

    def test_an_engine_file(self, converted, tmp_path):
        (tmp_path / "model.engine").write_bytes(converted.engine.serialize())
        x, extra = arguments()
        module = TRTModule(str(tmp_path / "model.engine"), ["x", "offset"], ["scores"])
        assert_same(module(x, extra["offset"]), model(x, extra)["scores"], 1e-6)

    def test_an_engine_that_tensorrt_refuses_leaves_the_module_running(self, converted):
        state, inputs = converted.state_dict(), arguments()
        module = loaded(state)
        with pytest.raises(RuntimeError, match=r"cannot load this engine.*truncated"):
            module.load_state_dict(changed(state, engine=state["engine"][:100]))
        assert_same(module(*inputs), model(*inputs), 1e-6)
