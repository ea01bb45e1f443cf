"""Makes or completes the environment that ./demo, ./test and .ci/run use. It needs only the standard library.

The environment sees the packages of the Python that runs this script, and installs only what is missing. So a torch
or TensorRT that the machine has, such as NVIDIA's on a Jetson, is used and never replaced. Its syntax is Python 3.6's
too, so that JetPack 4 gets a message.
"""

import argparse
import importlib.util
import json
import platform
import shutil
import site
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
DEMO = {"PIL": "pillow", "skimage": "scikit-image", "huggingface_hub": "huggingface_hub", "safetensors": "safetensors"}
RUNNER = {"pytest": "pytest", "xdist": "pytest-xdist", "expecttest": "expecttest"}  # the last for torch's OpInfo
# For each purpose, the modules it needs and the distribution that has each.
PACKAGES = {
    "demo": DEMO,
    "test": {**RUNNER, **DEMO, "matplotlib": "matplotlib"},
    "lint": {"ruff": "ruff", "mypy": "mypy", "importlinter": "import-linter"},
    "docs": {"mkdocs": "mkdocs>=1.6,<2", "material": "mkdocs-material"},
    "floor": RUNNER,
}
# tritonclient.grpc imports the last two.
DEPLOYMENT = {"onnx": "onnx", "graphviz": "graphviz", "grpc": "grpcio", "rapidjson": "python-rapidjson"}
DOCUMENTS = {"nbclient": "nbclient", "ipykernel": "ipykernel", "markdown_it": "markdown-it-py"}
FLOOR_PYTHON, FLOOR_TORCH = "3.8", "2.1.2"


def say(message):
    print(f"[setup] {message}", file=sys.stderr, flush=True)


def succeeds(*command, quiet=False):
    output = subprocess.DEVNULL if quiet else sys.stderr
    return subprocess.run([str(part) for part in command], stdout=output, stderr=output).returncode == 0


def is_jetson():
    return Path("/etc/nv_tegra_release").exists()


def has_gpu():
    return is_jetson() or bool(shutil.which("nvidia-smi") and succeeds("nvidia-smi", "-L", quiet=True))


def is_reachable(url):
    try:
        urllib.request.urlopen(url, timeout=20).close()
    except OSError:
        return False
    return True


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin" / "python"

    def ask(self, program):
        return json.loads(subprocess.check_output([str(self.python), "-c", f"import json; {program}"], cwd=self.folder))

    def missing(self, *modules):
        return self.ask(f"import importlib.util as u; print(json.dumps([m for m in {modules} if not u.find_spec(m)]))")

    def site_packages(self):
        return Path(self.ask("import sysconfig; print(json.dumps(sysconfig.get_path('purelib')))"))

    def create_venv(self, inherits):
        venv.create(self.folder, symlinks=True)
        if inherits:
            # --system-site-packages would skip a virtual environment that the user has activated.
            folders = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
            lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
            (self.site_packages() / "inherited.pth").write_text("".join(lines))

    def create_from_conda_forge(self, *specs):
        """PyPI's torch for x86-64 brings several GB of CUDA libraries. conda-forge has a build without them."""
        for tool in filter(shutil.which, ("micromamba", "mamba", "conda")):
            self.remove()
            channels = "--override-channels", "-c", "conda-forge"
            if succeeds(tool, "create", "-q", "-y", "-p", self.folder, *channels, "pip", *specs):
                return True
        return False

    def remove(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def install(self, *arguments, quiet=False):
        """pip is held to the torch, TensorRT and numpy that are there, so it fails rather than replace one."""
        if self.missing("pip") and not succeeds(self.python, "-m", "ensurepip", quiet=True):
            sys.exit("This Python has no pip. On Debian, Ubuntu or a Jetson: sudo apt install python3-pip python3-venv")
        installed = self.ask(
            "import importlib.metadata as m;"
            "print(json.dumps({str(d.metadata['Name']).lower(): d.version for d in list(m.distributions())[::-1]}))"
        )
        held = [name for name in installed if name in ("torch", "torchvision", "numpy") or name.startswith("tensorrt")]
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
            pins.writelines(f"{name}==={installed[name]}\n" for name in held)
            pins.flush()
            return succeeds(self.python, "-m", "pip", "install", "-q", "-c", pins.name, *arguments, quiet=quiet)

    def require(self, *arguments):
        say(f"pip install {' '.join(arguments)}")
        if not self.install(*arguments):
            sys.exit(f"pip could not install that into {self.folder}.")

    def add_checkout(self):
        """Unlike an editable install, this needs no network. Its name puts it before inherited.pth."""
        (self.site_packages() / "checkout.pth").write_text(f"{ROOT}\n")
        about = self.site_packages() / "torch2trt_checkout-0.dist-info"  # where torch.compile looks for backends
        about.mkdir(exist_ok=True)
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: torch2trt-checkout\nVersion: 0\n")
        (about / "entry_points.txt").write_text(
            "[torch_dynamo_backends]\ntorch2trt = torch2trt._tools.dynamo:backend\n"
        )

    def complete(self, packages):
        absent = self.missing(*packages)
        if absent:
            self.require(*(packages[module] for module in absent))


def create(environment):
    own = [name for name in ("torch", "tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)]
    if is_jetson() and "torch" not in own:
        sys.exit(f"{sys.executable} has no torch, and PyPI's cannot use a Jetson's GPU. Install NVIDIA's build first.")
    environment.create_venv(inherits=bool(own))
    if "torch" in own:
        say(f"Using the torch of {sys.executable}.")
        return
    if not has_gpu():
        say("There is no GPU, so looking for a CPU build of torch.")
        if is_reachable(f"{CPU_INDEX}/torch/") and environment.install(
            "--index-url", CPU_INDEX, "torch", "torchvision"
        ):
            return
        python = ".".join(platform.python_version_tuple()[:2])
        if environment.create_from_conda_forge(f"python={python}", "pytorch=*=cpu*", "torchvision=*=cpu*"):
            return
        say("Neither PyTorch's CPU index nor conda-forge has one within reach, so taking PyPI's build.")
        environment.remove()
        environment.create_venv(inherits=False)
    environment.require("torch", "torchvision")


def create_floor(environment):
    if environment.create_from_conda_forge(f"python={FLOOR_PYTHON}", f"pytorch={FLOOR_TORCH}=cpu*", "numpy<2"):
        return
    python = shutil.which(f"python{FLOOR_PYTHON}")
    if not (python and succeeds(python, "-m", "venv", "--clear", environment.folder)):
        sys.exit(f"Testing on the oldest supported versions needs micromamba, conda or python{FLOOR_PYTHON}.")
    environment.require(f"torch=={FLOOR_TORCH}", "numpy<2")


def add_tensorrt(environment):
    absent = environment.missing("tensorrt", "tensorrt_rtx")
    if not has_gpu():
        if "tensorrt_rtx" in absent:  # a module of its own, which leaves any `tensorrt` alone
            environment.require("tensorrt-rtx")
    elif len(absent) == 2:
        if is_jetson():
            sys.exit(f"{sys.executable} has no TensorRT. Run: sudo apt install nvidia-jetpack")
        environment.require("tensorrt")


def add_model_libraries(environment):
    """Only the tests of whole models need them, and torchvision works only beside the torch it was built for."""
    is_added = environment.missing("torchvision") and not is_jetson() and environment.install("torchvision", quiet=True)
    if is_added and not succeeds(environment.python, "-c", "import torchvision", quiet=True):
        succeeds(environment.python, "-m", "pip", "uninstall", "-y", "torchvision", quiet=True)
    if environment.missing("torchvision"):
        say("No torchvision was found for this torch, so the tests of whole models will skip.")
    else:
        environment.complete({"timm": "timm", "transformers": "transformers"})


def add_optional_libraries(environment):
    """Their tests skip without them, so a machine for which they have no wheels can still run the others."""
    for packages in (DEPLOYMENT, DOCUMENTS):
        absent = environment.missing(*packages)
        if absent and not environment.install(*(packages[module] for module in absent)):
            say(f"pip could not install {', '.join(absent)}, so the tests that need them will skip.")
    # The tests need only its schema of config.pbtxt. Its pins would hold back the protobuf and ml_dtypes of onnx.
    if environment.missing("tritonclient") and not environment.install("--no-deps", "tritonclient"):
        say("pip could not install tritonclient, so the tests that need it will skip.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=PACKAGES)
    purpose = parser.parse_args().purpose
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit(
            "torch2trt needs Python 3.8 or later. Name one in the PYTHON variable. "
            "On a Jetson, see docs/guide/jetson.md."
        )
    environment = Environment(ROOT / (".venv-floor" if purpose == "floor" else ".venv"))
    if not environment.python.exists() or environment.missing("torch"):
        say(f"Making {environment.folder}.")
        (create_floor if purpose == "floor" else create)(environment)
    add_tensorrt(environment)
    environment.complete({"numpy": "numpy", **PACKAGES[purpose]})
    if purpose == "test":
        add_model_libraries(environment)
        add_optional_libraries(environment)
    if purpose == "floor":  # a real installation, so that packaging is tested too
        environment.require("--no-deps", str(ROOT))
    else:
        environment.add_checkout()


if __name__ == "__main__":
    main()
