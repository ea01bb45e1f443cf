"""Writing a file loses nothing of the user's, and a damaged one is not read."""

import json
import os
import shutil
import stat
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from torch2trt import TRTModule
from torch2trt._cli import inspect, output, saved
from torch2trt._cli.outcome import Failure
from torch2trt._trt.plugins import library
from torch2trt.dataset import FolderDataset

pytestmark = pytest.mark.filterwarnings("ignore:This engine was built elsewhere")


def bare(data=b"an engine"):
    return TRTModule(SimpleNamespace(serialize=lambda: data))


def tree(folder):
    """Without the scratch folders that a killed process leaves."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path.as_posix(): (folder / path).read_bytes() for path in paths if ".torch2trt-" not in str(path)}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    "name", ["m.engine", "M.ENGINE", "m.Plan", "m.trt", ".engine", "m.engine ", "m.onnx", "m.ONNX", "m.safetensors"]
)
def test_a_checkpoint_is_not_saved_under_another_formats_name(name, tmp_path):
    with pytest.raises(ValueError, match=r"End it in \.pth"):
        bare().save(tmp_path / name)
    assert not tree(tmp_path)


@pytest.mark.parametrize("name", ["m.pth", "M.PT", "m.pth.tar", "engine", "m.engine.pth", "a b'$(c)\n;%s{}.pth"])
def test_names_that_a_checkpoint_may_have(name, tmp_path):
    bare().save(tmp_path / name)
    assert list(tree(tmp_path)) == [name] and saved.read(tmp_path / name).data == b"an engine"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_mode_and_owner(mode, tmp_path):
    bare().save(tmp_path / "m.pth")
    bare().export(tmp_path)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    paths = [tmp_path / name for name in tree(tmp_path)]
    for path in paths:
        os.chown(path, *owner)
        path.chmod(mode)
    bare(b"newer").save(tmp_path / "m.pth")
    bare(b"newer").export(tmp_path)
    assert saved.read(tmp_path / "m.pth").data == saved.read(tmp_path).data == b"newer"
    assert {(mode_of(path), path.stat().st_uid, path.stat().st_gid) for path in paths} == {(mode, *owner)}


@pytest.mark.parametrize("name", ["m.pth", "model.engine", "manifest.json"])
def test_a_read_only_file_is_not_replaced(name, tmp_path):
    bare().save(tmp_path / "m.pth")
    bare().export(tmp_path)
    (tmp_path / name).chmod(0o444)
    before = tree(tmp_path)
    with pytest.raises(PermissionError, match=f"{name} is read-only"):
        bare(b"newer").save(tmp_path / name) if name == "m.pth" else bare(b"newer").export(tmp_path)
    assert tree(tmp_path) == before


def test_a_link_is_followed_and_a_pipe_or_folder_is_left(tmp_path):
    (tmp_path / "latest.pth").symlink_to("first.pth")
    bare().save(tmp_path / "latest.pth")
    assert (tmp_path / "latest.pth").is_symlink() and saved.read(tmp_path / "first.pth").data == b"an engine"
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(OSError, match=r"is not a plain file|a folder"):
            bare().save(path)
    assert (tmp_path / "pipe").is_fifo() and not (tmp_path / "new").exists()


def test_a_file_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch):
    steps, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: steps.append(os.fstat(descriptor)))
    monkeypatch.setattr(os, "replace", lambda *paths: (steps.append("renamed"), replace(*paths)))
    bare().save(tmp_path / "m.pth")
    file, renamed, folder = steps
    assert (file.st_size, renamed) == ((tmp_path / "m.pth").stat().st_size, "renamed")
    assert folder.st_ino == tmp_path.stat().st_ino


def moments_of(action, folder, copies, monkeypatch):
    """Copies of the folder as a kill would leave it, before each change that `action` makes to a name."""
    made, is_copying = [], False

    def watched(change):
        def copy_and_change(*arguments, **options):
            nonlocal is_copying
            if not is_copying:
                is_copying = True
                made.append(shutil.copytree(folder, copies / str(len(made))))
                is_copying = False
            return change(*arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "mkdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
            if sys.version_info < (3, 11) and hasattr(Path, name):  # pathlib took os's functions when it was imported
                patch.setattr(Path, name, watched(getattr(Path, name)))
        action()
    return made


@pytest.mark.parametrize("triton", [None, "m"])
@pytest.mark.parametrize("first", [None, b"first Torch2trtTopK"], ids=["into nothing", "over an export"])
def test_an_export_killed_at_any_point_blocks_no_other_and_loses_nothing(first, triton, tmp_path, monkeypatch):
    def export(data, root):
        return bare(data).export(root / "m" if triton is None else root, triton=triton)

    (tmp_path / "built.so").write_bytes(b"plugins")
    monkeypatch.setenv(library.VARIABLE, str(tmp_path / "built.so"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    (root := tmp_path / "root").mkdir()
    if first:
        (export(first, root) / "notes.txt").write_text("mine")
    wanted = {**tree(export(b"last", tmp_path / "clean")), **({"notes.txt": b"mine"} if first else {})}
    once = moments_of(lambda: export(b"second", root), root, tmp_path / "once", monkeypatch)
    assert len(once) > 5
    twice = []
    for left in once:
        again = shutil.copytree(left, left.with_name(f"{left.name} again"))
        twice += moments_of(partial(export, b"third Torch2trtTopK", again), again, Path(f"{left} twice"), monkeypatch)
    for left in [*once, *twice]:
        if (left / "m").exists():
            try:
                assert saved.read(left / "m").data in (first, b"second", b"third Torch2trtTopK")
            except Failure as failure:
                assert "stopped before its end" in str(failure)
            output.check(left if triton else left / "m", "export", triton)
        last = export(b"last", left)
        assert saved.read(last).data == b"last"
        if triton is None:
            assert tree(last) == wanted
        else:
            plans = [(version / "model.plan").read_bytes() for version in sorted(last.glob("[0-9]"))]
            assert plans[-1] == b"last" and (not first or plans[0] == first)
            assert tree(last).items() >= {
                (name, wanted[name]) for name in wanted.keys() & {"config.pbtxt", "notes.txt"}
            }


def test_a_file_put_into_an_unfinished_export_is_kept(tmp_path, monkeypatch):
    folder = bare(b"first").export(tmp_path / "export")
    for left in moments_of(lambda: bare(b"second").export(folder), folder, tmp_path / "copies", monkeypatch):
        (left / "model.engine").write_bytes(b"mine")
        with pytest.raises(FileExistsError, match=r"model\.engine was not written by an export"):
            bare(b"third").export(left)


def test_a_manifest_of_format_1_is_read_and_replaced(tmp_path):
    path = bare(b"old").export(tmp_path) / "manifest.json"
    keys = "format", "engine", "plugins", "built_with", "loaded_with", "inputs", "outputs", "checks", "conditions"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps({**{key: manifest[key] for key in (*keys, "sha256")}, "format_version": 1}))
    assert (saved.read(tmp_path).format_version, saved.read(tmp_path).data) == (1, b"old")
    assert inspect.facts_of(saved.read(tmp_path))["limits"] is None
    bare(b"new").export(tmp_path)
    assert (saved.read(tmp_path).format_version, saved.read(tmp_path).data) == (2, b"new")


def test_a_manifest_cannot_name_a_file_outside_the_export(tmp_path):
    path = bare().export(tmp_path / "export") / "manifest.json"
    path.write_text(path.read_text().replace("model.engine", "../model.engine"))
    (tmp_path / "model.engine").write_bytes(b"an engine")
    with pytest.raises(Failure, match="no file of an export"):
        saved.read(path)
    (path.parent / "model.engine").unlink()
    bare(b"new").export(path.parent)
    assert (tmp_path / "model.engine").read_bytes() == b"an engine"


def test_a_flipped_bit_in_a_checkpoint_with_no_checksum_of_ours(tmp_path):
    torch.save({"engine": bytearray(b"an engine"), "input_names": [], "output_names": []}, path := tmp_path / "m.pth")
    path.write_bytes(path.read_bytes().replace(b"an engine", b"an engind"))
    with pytest.raises(RuntimeError, match="is corrupted"):
        TRTModule.load(path)


def test_a_flipped_bit_in_a_datasets_file(tmp_path):
    (dataset := FolderDataset(tmp_path)).insert([torch.full((16,), ord("A"), dtype=torch.uint8)])
    path = tmp_path / "input_0.pth"
    path.write_bytes(path.read_bytes().replace(b"A" * 16, b"A" * 15 + b"C"))
    with pytest.raises(ValueError, match=r"input_0\.pth is damaged"):
        dataset[0]
