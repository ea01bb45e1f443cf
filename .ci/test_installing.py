"""Installs torch2trt as users do. It needs git and a package index, so .ci/run runs it and ./test does not."""

import email
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PLUGIN_LIBRARY = "torch2trt/_trt/plugins/libtorch2trt_ops.so"
LEFTOVERS = [
    PLUGIN_LIBRARY,
    f"build/lib/{PLUGIN_LIBRARY}",
    "build/lib/torch2trt/deleted.py",
    "plugins/kernels/argmax.o",
]
CONVERT = """
import torch, torch2trt
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Upsample(scale_factor=2, mode="bilinear")).eval()
x = torch.randn(1, 3, 4, 4)
expected, device = model(x), "cuda" if torch.cuda.is_available() else "cpu"
converted = torch2trt.torch2trt(model.to(device), [torch.ones_like(x, device=device)], build_cache=False)
torch.testing.assert_close(torch2trt.reference(converted)(x.to(device)).cpu(), expected)
torch.save(converted.state_dict(), "model.pth")
print(torch2trt.__file__)
"""
LOAD = """
import sys, torch, torch2trt
loaded = torch2trt.TRTModule()
loaded.load_state_dict(torch.load("model.pth"))
stages = "_driver", "_capture", "_safety", "_rewrite", "_lower", "_build", "_numerics", "_evaluator", "converters"
print(loaded.output_names, [stage for stage in stages if f"torch2trt.{stage}" in sys.modules])
"""
BY_NAME = """
import sys, torch
on_gpu = torch.cuda.is_available()
x = torch.randn(3, device="cuda" if on_gpu else "cpu")
compiled = torch.compile(lambda x: x.relu().lgamma(), backend="torch2trt", options={"reference": not on_gpu})
torch.testing.assert_close(compiled(x), x.relu().lgamma())
print([part.runs_in for part in sys.modules["torch2trt"].compile_report().graphs[0]])
"""
GUIDES = "torch-compile", "dynamic-shapes", "new-weights", "serving"
COMPILE = """
import pathlib, runpy, sys, pytest
from torch2trt._trt.plugins import library
machine = runpy.run_path(sys.argv[1])["Machine"](pathlib.Path.cwd(), pytest.MonkeyPatch())
machine.add_nvcc(), machine.add_headers()
library.load_for(b"Torch2trtTopK")
print(machine.builds(), library._builds().__file__)
"""


def run(*command, cwd, succeeds=True):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def is_source(path):
    return path.is_file() and path.suffix != ".pyc"


class Environment:
    """Borrows pip, torch and TensorRT from this Python, and has no torch2trt."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        (self.packages,) = folder.glob("lib/python*/site-packages")
        # A folder that a .pth file names does not have its own .pth files read, such as the checkout's.
        borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
        write(self.packages / "borrowed.pth", "\n".join(borrowed))
        assert self.imported() is None

    def python(self, *arguments):
        return run(self.folder / "bin" / "python", *arguments, cwd=self.folder)

    def install(self, *arguments):
        self.python("-m", "pip", "install", "--no-compile", *arguments)

    def uninstall(self):
        return "Successfully uninstalled" in self.python("-m", "pip", "uninstall", "-y", "torch2trt").stdout

    def imported(self):
        """The folder that `import torch2trt` would read."""
        program = "import importlib.util as u; spec = u.find_spec('torch2trt'); spec and print(spec.origin)"
        origin = self.python("-c", program).stdout.strip()
        return Path(origin).parent if origin else None

    def files(self):
        return {str(path.relative_to(self.packages)) for path in self.imported().rglob("*") if is_source(path)}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with the working tree's files, in which earlier builds have left some of their own."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]):
        run("git", *settings, *command, cwd=folder)
    for name in LEFTOVERS:
        write(folder / name)
    write(folder / "torch2trt.egg-info" / "SOURCES.txt", PLUGIN_LIBRARY)
    return folder


@pytest.fixture(scope="module")
def package_files(checkout):
    names = run("git", "ls-files", "torch2trt", "converters", "plugins", cwd=checkout).stdout.splitlines()
    return {name if name.startswith("torch2trt/") else f"torch2trt/{name}" for name in names if "/." not in name}


@pytest.fixture(scope="module")
def sdist(checkout):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=checkout)
    (path,) = checkout.glob("dist/*.tar.gz")
    return path


@pytest.fixture(scope="module")
def wheel(checkout):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=checkout)
    (path,) = checkout.glob("dist/*.whl")
    return path


@pytest.fixture
def git_url(checkout):
    return f"git+{checkout.as_uri()}"


@pytest.fixture
def stand_in(tmp_path):
    """A wheel with the name and version of NVIDIA's torch2trt, and a module that ours lacks."""
    path, about = tmp_path / "torch2trt-0.5.0-py3-none-any.whl", "torch2trt-0.5.0.dist-info"
    files = {
        "torch2trt/__init__.py": "",
        "torch2trt/converters/older.py": "",
        f"{about}/METADATA": "Metadata-Version: 2.1\nName: torch2trt\nVersion: 0.5.0\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{about}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{about}/RECORD"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


@pytest.mark.parametrize("source", ["sdist", "wheel", "git_url"])
def test_an_installed_package_converts_and_loads(source, environment, package_files, request):
    environment.install(request.getfixturevalue(source))
    assert environment.files() == package_files
    assert environment.python("-c", CONVERT).stdout.strip() == str(environment.packages / "torch2trt" / "__init__.py")
    assert environment.python("-c", LOAD).stdout.strip() == "['output_0'] []"
    if source == "wheel":
        command = environment.folder / "bin" / "torch2trt"
        assert "float32[1, 3, 4, 4]" in run(command, "inspect", "model.pth", cwd=environment.folder).stdout
        line = "convert", "model.pth", "--shape", "1x3", "-o", "again.pth"
        (message,) = run(command, *line, cwd=environment.folder, succeeds=False).stderr.splitlines()
        assert "holds an engine already" in message and not (environment.folder / "again.pth").exists()
        assert environment.python("-c", BY_NAME).stdout.strip() == "['engine', 'pytorch']"
        compiled = environment.python("-c", COMPILE, ROOT / "tests" / "support" / "toolchain.py").stdout
        assert compiled == f"1 {environment.packages / 'torch2trt' / 'plugins' / '_builds.py'}\n"


def test_the_guides_run_from_the_wheel(environment, wheel, checkout):
    environment.install(wheel)
    for name in ("docs", "tests", "examples"):
        shutil.copytree(checkout / name, environment.folder / name)
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(checkout / name, environment.folder)
    assert environment.imported() == environment.packages / "torch2trt"
    chosen = f"commands_of_their_guide or (samples_run and ({' or '.join(GUIDES)}))"
    printed = environment.python("-m", "pytest", "tests/project/test_docs.py", "-k", chosen).stdout
    assert f" {len(GUIDES) + 1} passed" in printed, printed


def test_the_wheel_registers_the_backend(wheel):
    """Its own tests would also find the checkout's entry point, among the borrowed packages."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/entry_points.txt"))
        assert "[torch_dynamo_backends]\ntorch2trt = torch2trt._tools.dynamo:backend" in archive.read(name).decode()


def test_the_wheel_holds_the_converters_subpackages(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {f"torch2trt/converters/{name}/__init__.py" for name in ("resize", "selection", "rewrites")} <= names


def test_leftovers_stay_out_of_the_distributions(sdist, wheel):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert "setup.py" in names and not names & set(LEFTOVERS)
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_plugin_library_is_packed_when_asked_for(checkout, tmp_path):
    folder = shutil.copytree(checkout, tmp_path / "copy", ignore=shutil.ignore_patterns(".git", "dist"))
    write(folder / "plugins" / "_compile.py", "def build(output): output.write_text('just built')")
    run(sys.executable, "setup.py", "bdist_wheel", "--plugins", cwd=folder)
    (path,) = folder.glob("dist/*-linux_*.whl")
    with zipfile.ZipFile(path) as archive:
        assert archive.read(PLUGIN_LIBRARY) == b"just built"


@pytest.mark.parametrize(
    "kernel, required", [("6.8.0-45-generic", {"numpy", "torch"}), ("5.10.120-tegra", {"numpy"})], ids=["pc", "jetson"]
)
def test_pip_never_replaces_the_torch_of_a_jetson(wheel, kernel, required):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        requirements = map(Requirement, email.message_from_bytes(archive.read(name)).get_all("Requires-Dist"))
    machine = {"platform_release": kernel, "extra": ""}
    assert {each.name for each in requirements if not each.marker or each.marker.evaluate(machine)} == required


def test_installing_over_an_older_torch2trt_and_going_back(environment, stand_in, wheel, package_files):
    environment.install(stand_in)
    older = environment.files()
    environment.install(wheel)
    assert environment.files() == package_files
    environment.install(stand_in)
    assert environment.files() == older


def test_the_upgrade_steps_remove_an_egg_that_shadows_ours(environment, wheel, package_files):
    environment.install(wheel)
    # What `setup.py install` leaves. It comes first on the path, as one in the user's own folder does.
    egg = environment.packages / "torch2trt-0.5.0-py{}.{}.egg".format(*sys.version_info)
    write(egg / "torch2trt" / "__init__.py")
    write(egg / "EGG-INFO" / "PKG-INFO", "Metadata-Version: 1.0\nName: torch2trt\nVersion: 0.5.0\n")
    write(
        egg.with_name("easy-install.pth"), f"./{egg.name}\nimport sys; sys.path.sort(key=lambda p: p[-4:] != '.egg')\n"
    )
    assert environment.imported() == egg / "torch2trt"

    assert [environment.uninstall() for _ in range(3)] == [True, True, False]
    assert environment.imported() is None
    environment.install(wheel)
    assert environment.files() == package_files


def test_the_python_of_jetpack_4_is_told_what_to_use(checkout, tmp_path):
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if not tool:
        pytest.skip("needs micromamba or conda, for Python 3.6")
    channels = "--override-channels", "-c", "conda-forge"
    run(tool, "create", "-q", "-y", "-p", tmp_path / "old", *channels, "python=3.6", "pip", cwd=tmp_path)
    for arguments, advice in [
        (["-m", "pip", "install", "."], "On JetPack 4, use NVIDIA's torch2trt"),
        (["setup.py", "install"], "On JetPack 4, use NVIDIA's torch2trt"),
        (["scripts/environment.py", "demo"], "docs/guide/jetson.md"),
    ]:
        assert advice in run(tmp_path / "old" / "bin" / "python", *arguments, cwd=checkout, succeeds=False).stderr
