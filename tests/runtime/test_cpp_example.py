"""examples/cpp. With no GPU it is built on stand_ins/, which play back what the reference evaluator computes."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support import HAS_GPU, convert, floats, needs_half, on_device, runner
from torch2trt import _trt
from torch2trt._evaluator import Evaluator
from torch2trt._ir import sizes
from torch2trt._trt.plugins import library
from torch2trt.plugins import _builds, _compile
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"
STAND_INS = Path(__file__).parents[1] / "support" / "stand_ins"
HEADERS = [Path(folder).absolute() for folder in os.environ.get("TENSORRT_HEADERS", "").split(":") if folder]
SCORES = {"min_shapes": [(1, 5, 2, 2)], "max_shapes": [(2, 5, 9, 9)], "input_names": ["scores"]}


def must_run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout


def json_headers():
    for folder in (*HEADERS, Path("/usr/local/include"), Path("/usr/include")):
        if (folder / "nlohmann" / "json.hpp").is_file():
            return folder
    pytest.skip("needs nlohmann/json.hpp: install nlohmann-json3-dev, or put it in a folder of TENSORRT_HEADERS")


def installed_tensorrt():
    """The headers of the TensorRT that Python has, and its library."""
    try:
        builds = _builds.Builds(library.tensorrt_version())
        given = next((folder for folder in HEADERS if _compile.major_version(folder) == builds.major), None)
        return builds.toolchain(given)[1:]
    except (library.Unavailable, _compile.CompileError) as reason:
        pytest.skip(f"needs TensorRT's library, and its headers in TENSORRT_HEADERS: {reason}")


def build(folder, headers, nvinfer, *options):
    paths = f"-DTensorRT_INCLUDE_DIR={headers}", f"-DTensorRT_LIBRARY={nvinfer}", f"-DJSON_INCLUDE_DIR={json_headers()}"
    must_run(
        "cmake", "-S", EXAMPLE, "-B", folder, "-DCMAKE_CXX_FLAGS=-Werror", "-DCMAKE_UNITY_BUILD=ON", *paths, *options
    )
    must_run("cmake", "--build", folder)
    return folder / "run_export"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    if HAS_GPU:
        return build(folder, *installed_tensorrt())
    empty = folder / "libempty.a"  # the stand-ins are only headers
    empty.write_text("!<arch>\n")
    return build(folder, STAND_INS, empty, f"-DCUDA_INCLUDE_DIR={STAND_INS}", f"-DCUDA_LIBRARY={empty}")


def mask(scores):
    return F.interpolate(scores, size=(21, 34), mode="bilinear").argmax(1)


@pytest.fixture(scope="module")
def segmenter(program):
    return convert(mask, floats(1, 5, 6, 7), output_names=["mask"], **SCORES)


def prepare(converted, folder, *inputs, triton=None):
    """Exports, and gives the program's arguments for one call."""
    exported = converted.export(folder / "export", triton=triton)
    manifest = json.loads((exported / "manifest.json").read_text())
    given = {x["name"]: y.to(getattr(torch, x["engine_dtype"])) for x, y in zip(manifest["inputs"], inputs)}
    if not HAS_GPU:
        record(converted, manifest, given, exported / manifest["engine"])
    arguments = [exported, folder / "results"]
    for number, (name, x) in enumerate(given.items()):
        x.numpy().tofile(folder / f"{number}.raw")
        arguments.append(f"{name}={folder}/{number}.raw:{'x'.join(map(str, x.shape))}")
    return arguments


def record(converted, manifest, inputs, path):
    values = {**inputs, **Evaluator(converted.network, engine_of(converted).borrowed)(inputs)}
    tensors = {tensor["name"]: tensor for tensor in manifest["inputs"] + manifest["outputs"]}
    codes = {"float32": 0, "float16": 1, "int32": 3, "bool": 4, "uint8": 5, "int64": 8}
    for name, tensor in tensors.items():
        value = values[name].numpy()
        tensor.update(dtype=codes[value.dtype.name], called_with=value.shape, bytes=list(value.tobytes()))
    path.write_text(json.dumps(tensors))


def results(program, arguments):
    """Each file, read as the program describes it."""
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {
        name: torch.from_numpy(np.fromfile(arguments[1] / f"{name}.bin", dtype).reshape(json.loads(shape)))
        for name, dtype, shape in re.findall(r"^(\S+)\.bin (\w+)(\[.*\])$", result.stdout, re.MULTILINE)
    }


def failure(program, arguments):
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert not arguments[1].exists()
    return result.stderr


def edit_manifest(folder, **entries):
    path = folder / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **entries}))


def assert_masks_equal_pythons(program, converted, folder):
    for number, (shape, triton) in enumerate([((1, 5, 6, 7), None), ((2, 5, 9, 3), "segmenter")]):
        scores = floats(*shape)
        got = results(program, prepare(converted, folder / str(number), scores, triton=triton))["mask"]
        assert got.dtype == (torch.int64 if _trt.has_int64() else torch.int32)
        assert torch.equal(got.long(), runner(converted)(on_device(scores)).cpu())
        assert torch.equal(got.long(), mask(on_device(scores)).cpu())


def test_the_mask_equals_pythons(program, segmenter, tmp_path):
    assert_masks_equal_pythons(program, segmenter, tmp_path)
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.gpu
@pytest.mark.plugins
def test_the_mask_equals_pythons_with_the_plugin(program, tmp_path):
    converted = convert(mask, floats(1, 5, 6, 7), output_names=["mask"], plugins=True, **SCORES)
    assert_masks_equal_pythons(program, converted, tmp_path)
    assert (tmp_path / "0" / "export" / library.FILE_NAME).is_file()


def test_padding_is_cut_and_checks_are_obeyed(program, tmp_path, without_int64):
    def forward(x, places):
        return x[x[:, 0] > 0], x.t()[:, x[:, 1] > 0], x[places], x > 0

    x, places = floats(7, 3), torch.tensor([6, 0])
    converted = convert(forward, x, places, output_names=["rows", "columns", "chosen", "../signs"])
    for number, x in enumerate([floats(7, 3), -floats(7, 3).abs()]):
        got = results(program, prepare(converted, tmp_path / str(number), x, places))
        for name, want in zip(["rows", "columns", "chosen", "%2E%2E%2Fsigns"], forward(x, places)):
            assert torch.equal(got[name], want)
    message = failure(program, prepare(converted, tmp_path / "beyond", x, torch.tensor([7, 0])))
    assert "An index is out of range" in message
    assert "x[places]" in message


def test_an_overflow_and_a_broken_condition_name_the_models_line(program, tmp_path, without_int64):
    def forward(a, b):
        return a * b

    a = torch.tensor([[3], [4]])
    converted = convert(forward, a, a + 1, max_batch_size=4)
    assert results(program, prepare(converted, tmp_path / "fits", a, -a))["output_0"].tolist() == [[-9], [-16]]
    message = failure(program, prepare(converted, tmp_path / "overflows", a << 20, -a << 20))
    assert re.search(r"does not fit .*\n +return a \* b", message)
    arguments = prepare(converted, tmp_path / "differs", a, a)
    torch.ones(3, dtype=torch.int32).numpy().tofile(tmp_path / "three.raw")
    message = failure(program, [*arguments[:3], f"input_1={tmp_path}/three.raw:3x1"])
    assert re.search(r"The model relies on .*\n +return a \* b", message)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=needs_half)])
def test_an_input_is_held_to_its_limit(program, tmp_path, dtype):
    def forward(depth):
        return (torch.where(depth.isnan(), 0, depth) @ torch.ones(3, 2).to(depth)).float()

    x = torch.tensor([[-3, 1e-5, torch.nan]], dtype=dtype)
    converted = convert(forward, x, input_names=["depth"], fp16_mode=True)
    limit = engine_of(converted).signature.limits["depth"].magnitude
    x[0, 0] = -0.99 * limit
    assert results(program, prepare(converted, tmp_path / "fits", x))["output_0"].isfinite().all()
    for value, shown in [(-1.01 * limit, "-"), (torch.inf, "inf"), (-torch.inf, "-inf")]:
        x[0, 0] = value
        assert f"depth holds {shown}" in failure(program, prepare(converted, tmp_path / shown, x))


def test_a_manifest_of_version_1_still_runs(program, segmenter, tmp_path):
    scores = floats(1, 5, 6, 7)
    arguments = prepare(segmenter, tmp_path, scores)
    manifest = json.loads((arguments[0] / "manifest.json").read_text())
    del manifest["limits"]
    (arguments[0] / "manifest.json").write_text(json.dumps({**manifest, "format_version": 1}))
    assert torch.equal(results(program, arguments)["mask"].long(), runner(segmenter)(on_device(scores)).cpu())


def test_every_operator_of_a_condition_means_what_it_does_in_python(program, segmenter, tmp_path):
    arguments = prepare(segmenter, tmp_path, floats(1, 5, 6, 7))
    conditions = [{"test": ["==", ["size", "scores", 3], 7], "message": "size"}]
    for op, function in sizes._FUNCTIONS.items():
        for pair in [(7, 2), (-7, 2), (2, 2), (0, 3), (2.5, -2), (-3.5, 1), (False, True)]:
            operands = pair[: getattr(function, "nin", 1)]
            test = ["==", [op, *operands], sizes.evaluate(sizes.Size(op, operands), {})]
            if not (op in ("sqrt", "log", "log2") and operands[0] <= 0):  # outside their domain
                conditions.append({"test": test, "message": str(test)})
    edit_manifest(arguments[0], conditions=[*conditions, {"test": ["<", 2, 1], "message": "the last one"}])
    assert "run_export: the last one" in failure(program, arguments)


def test_an_engine_built_elsewhere_needs_nothing_of_the_manifest(program, segmenter, tmp_path):
    scores = floats(1, 5, 6, 7)
    arguments = prepare(segmenter, tmp_path, scores)
    edit_manifest(arguments[0], inputs=None, outputs=None, checks=None, conditions=None, limits=None)
    assert torch.equal(results(program, arguments)["mask"].long(), runner(segmenter)(on_device(scores)).cpu())


@pytest.mark.parametrize(
    "given, message",
    [
        ([], "the input scores, float32[-1, 5, -1, -1], is missing"),
        (["scores={file}"], "give its shape too"),
        (["scores={file}:5x6x7"], "its shape cannot be 5x6x7"),
        (["scores={file}:1x5x2x21"], "the engine takes from float32[1, 5, 2, 2] to float32[2, 5, 9, 9]"),
        (["scores={file}:1x5x6x6"], "which is 720 bytes, but was given 840"),
        (["scores={file}.gone:1x5x6x7"], "cannot read"),
        (["scores={file}:1x5x6x7", "other=x"], "other=x names no input"),
    ],
)
def test_bad_inputs_are_explained(program, segmenter, tmp_path, given, message):
    folders = prepare(segmenter, tmp_path, floats(1, 5, 6, 7))[:2]
    assert message in failure(program, [*folders, *(text.format(file=tmp_path / "0.raw") for text in given)])


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"format": "other"}, "is not the manifest of a torch2trt export"),
        ({"format_version": 4}, "has format version 4"),
        ({"format_version": 3, "state": []}, "has state, which this example does not carry"),
        ({"inputs": [{"profiles": []}]}, "has several shape profiles"),
        ({"plugins": "gone.so"}, "cannot load the plugin library"),
        ({"engine": "zeros"}, "TensorRT cannot load"),
    ],
)
def test_a_bad_export_is_explained(program, segmenter, tmp_path, entries, message):
    arguments = prepare(segmenter, tmp_path, floats(1, 5, 6, 7))
    (arguments[0] / "zeros").write_bytes(bytes(1024))
    edit_manifest(arguments[0], **entries)
    assert message in failure(program, arguments)


@pytest.mark.parametrize("headers", HEADERS or [None], ids=str)
def test_it_compiles_against_tensorrts_headers(headers, tmp_path):
    try:
        headers, nvcc = _compile.find_headers(given=headers), _compile.find_nvcc()
    except _compile.CompileError as reason:
        pytest.skip(f"needs nvcc, and TensorRT's headers in TENSORRT_HEADERS: {reason}")
    flags = "-std=c++17", "-Xcompiler=-Wall,-Wextra,-Werror,-fsyntax-only", "-c", "-o", tmp_path / "unused.o"
    # Naming /usr/include would put it before the standard library's own folder.
    folders = [f"-isystem={folder}" for folder in (headers, json_headers()) if folder != Path("/usr/include")]
    for source in EXAMPLE.glob("*.cpp"):
        must_run(nvcc, *flags, *folders, source)
