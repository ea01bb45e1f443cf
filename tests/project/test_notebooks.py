"""Executes each notebook in a real kernel, in a copy and with no network. A notebook asserts its own claims.

If EXECUTED_NOTEBOOKS names a folder, the executed copies are kept there, with the README's picture as masks.png.
"""

import base64
import os
import re
import shutil
from pathlib import Path

import pytest

from support import HAS_GPU

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
kernelspec, kernels = pytest.importorskip("jupyter_client.kernelspec"), pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")
pytest.importorskip("matplotlib")

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Pretrained weights are used if they are in Hugging Face's cache. The user's other files are left alone."""
    home = tmp_path_factory.mktemp("home")
    own = {name: str(home) for name in ("XDG_CACHE_HOME", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    models = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    inherited = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"HF_HOME": str(models), **inherited, **own, "HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}


def execute(notebook, folder, environment):
    # With no folders to search, the only kernel is this interpreter's.
    specs = kernelspec.KernelSpecManager(kernel_dirs=[])
    manager = kernels.AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs, ip="127.0.0.1")
    client = nbclient.NotebookClient(notebook, manager, timeout=900, startup_timeout=300, record_timing=False)
    client.execute(cwd=str(folder), env=environment, cleanup_kc=True)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures_of(notebook):
    return [base64.b64decode(o.data["image/png"]) for o in outputs_of(notebook) if "image/png" in o.get("data", ())]


def keep(notebook, name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for cell in notebook.cells:
        if "outputs" in cell:  # a build's progress erases itself on a screen
            cell.outputs = [output for output in cell.outputs if not output.get("text", "").startswith("\r")]
    text = re.sub(r"[\w/-]*/ipykernel_\d+/\d+\.py", "the cell", nbformat.writes(notebook))
    (folder / name).write_text(f"{text}\n", "utf-8")
    if name == NOTEBOOKS[0].name and pictures_of(notebook):
        (folder / "masks.png").write_bytes(pictures_of(notebook)[0])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_draws_and_says_what_ran(path, environment, tmp_path):
    if "resnet_segmenter" in path.read_text("utf-8"):
        for package in ("skimage", "huggingface_hub", "safetensors"):
            pytest.importorskip(package)
    if "detr-resnet-50" in path.read_text("utf-8") and not os.environ.get("EXECUTED_NOTEBOOKS"):
        pytest.skip("is slow, so it runs only with EXECUTED_NOTEBOOKS")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.get("outputs", []).clear()  # or a failed run would keep the later cells' old ones
    try:
        execute(notebook, tmp_path / "notebooks", environment)
    finally:
        if folder := os.environ.get("EXECUTED_NOTEBOOKS"):
            keep(notebook, path.name, Path(folder))
    printed = "".join(output.get("text", "") for output in outputs_of(notebook))
    assert ("Engines run on" if HAS_GPU else "the CPU evaluator stands in") in printed
    assert pictures_of(notebook)


def test_there_are_five_and_they_are_small():
    assert len(NOTEBOOKS) == 5
    assert sum(path.stat().st_size for path in NOTEBOOKS) < 1_000_000
