"""The library builds itself when it is first needed, and only then."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import pytest

from support.toolchain import PATIENCE, RELEASED, library_text, wait_until, write
from torch2trt._base import status_line
from torch2trt._cli import machine
from torch2trt._cli.doctor import trials
from torch2trt._trt.plugins import library
from torch2trt._trt.plugins.settings import KINDS
from torch2trt.plugins import __main__, _builds, _compile

ENGINE = b"\0Torch2trtTopK\0"
SUPPORT = Path(__file__).parents[1] / "support" / "toolchain.py"  # its package imports the compiler
LOAD = f"""
import runpy, sys, pytest
from torch2trt._trt.plugins import library
runpy.run_path({str(SUPPORT)!r})["Machine"](sys.argv[1], pytest.MonkeyPatch())
print("ready", flush=True)
library.load_for({ENGINE!r})
stages = "_driver _capture _safety _rewrite _lower _build _numerics _evaluator converters plugins._fetch"
print([stage for stage in stages.split() if f"torch2trt.{{stage}}" in sys.modules])
"""


def scratch_folders(jetson):
    return list(jetson.folder.rglob(f"{_compile.SCRATCH_PREFIX}*"))


def test_an_engine_that_needs_the_library_has_it_built_once(jetson):
    library.load_for(b"an engine with no plugin")
    assert jetson.calls() == []
    for _ in range(2):
        library.load_for(ENGINE)
        assert jetson.registered == set(KINDS)
        jetson.restart()
    assert jetson.builds() == 1
    assert {Path(call[-3]) for call in jetson.calls()[:-1]} >= {*_compile.KERNELS, *_compile.WRAPPERS}
    assert all("-gencode=arch=compute_87,code=[sm_87,compute_87]" in call for call in jetson.calls())
    assert scratch_folders(jetson) == []


def test_threads_share_one_build(jetson):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: library.find(), range(4)))) == 1
    assert jetson.builds() == 1


def test_processes_share_one_build_though_the_first_is_killed_and_import_no_compiler(jetson):
    def started():
        process = stack.enter_context(subprocess.Popen([sys.executable, "-c", LOAD, jetson.folder], stdout=PIPE))
        stack.callback(process.kill)
        return process

    hold = write(jetson.folder / "hold")
    with contextlib.ExitStack() as stack:
        first = started()
        wait_until(jetson.calls)
        second, third = started(), stack.enter_context(ThreadPoolExecutor(1)).submit(library.find)
        stack.callback(hold.unlink, missing_ok=True)
        assert second.stdout.readline() == b"ready\n"
        assert len(scratch_folders(jetson)) == 1
        first.kill()
        first.wait()
        hold.unlink()
        assert second.communicate(timeout=PATIENCE)[0] == b"[]\n"
        assert third.result().read_text().strip() == library_text()
    assert jetson.builds() == 1
    assert scratch_folders(jetson) == []


def test_a_ctrl_c_ends_the_compilers_and_is_not_taken_for_a_failure(jetson, ctrl_c):
    def interrupted(seconds):
        wait_until(jetson.calls)
        signal.raise_signal(signal.SIGINT)

    hold = write(jetson.folder / "hold")
    with mock.patch.object(_compile, "time", mock.Mock(sleep=interrupted)), pytest.raises(KeyboardInterrupt):
        library.load()
    is_running = Path("/proc", jetson.calls()[0][0]).exists()
    hold.unlink()
    assert not is_running
    assert scratch_folders(jetson) == []
    assert library.load().path.is_file()


def test_a_terminal_is_shown_the_progress(jetson, monkeypatch):
    screen, hold = io.StringIO(), write(jetson.folder / "hold")
    monkeypatch.setattr(status_line, "_DELAY", 0)
    monkeypatch.setattr(status_line, "_INTERVAL", 0.01)
    monkeypatch.setattr(status_line, "_is_watched", lambda _: True)
    with contextlib.redirect_stderr(screen), ThreadPoolExecutor(1) as pool:
        pool.submit(library.load)
        try:
            wait_until(lambda: " s, 0/" in screen.getvalue())
        finally:
            hold.unlink()
    assert screen.getvalue().startswith("\rCompiling torch2trt's plugins: ")
    assert screen.getvalue().endswith(" \r")


@pytest.mark.parametrize("cure", ["the command", "another nvcc", "a day"])
def test_a_failed_build_is_not_repeated_until_something_changes(jetson, cure):
    fail = write(jetson.folder / "fail")
    for _ in range(2):
        calls = len(jetson.calls())
        with pytest.raises(RuntimeError, match=r"built: kernel.cu\(7\): error: no such thing \(the rest is in"):
            library.load_for(ENGINE)
        jetson.restart()
    assert len(jetson.calls()) == calls > 0
    (log,) = jetson.folder.rglob("failure-*.log")
    assert "and more\nThe command was" in log.read_text()
    fail.unlink()
    if cure == "the command":
        __main__.main(["build"])
    elif cure == "another nvcc":
        jetson.add_nvcc(cuda=12)
    else:
        os.utime(log, (0, log.stat().st_mtime - _builds._RETRY_AFTER - 1))
    library.load_for(ENGINE)
    assert jetson.builds() == 1


def test_a_cache_that_cannot_be_written_is_a_reason_like_any_other(jetson):
    write(jetson.folder / "cache")
    with pytest.raises(library.Unavailable, match=r"could not be built: .*Not a directory.*Set XDG_CACHE_HOME"):
        library.load()


def test_the_key_covers_each_source_and_the_flags(tmp_path, monkeypatch):
    kernels = _compile.KERNELS[0].parent
    assert set(_compile.SOURCES) == {*kernels.iterdir(), *_compile.WRAPPERS[0].parent.iterdir()}
    monkeypatch.setattr(_compile, "SOURCES", [write(tmp_path / "numbers.cuh")])
    monkeypatch.setattr(_compile, "__file__", str(write(tmp_path / "_compile.py")))
    keys = {_builds._source_digest.__wrapped__()}
    for path in tmp_path.iterdir():
        path.write_text("changed")
        keys.add(_builds._source_digest.__wrapped__())
    assert len(keys) == 3


@pytest.mark.parametrize(
    "change, builds",
    [
        ({"tensorrt": "8.6.1"}, 2),
        ({"tensorrt": "8.5.3"}, 1),
        ({"driver": _compile.Driver(13, [80])}, 2),
        ({"driver": _compile.Driver(12, [87])}, 2),
        ({"driver": _compile.Driver(14, [90])}, 1),
    ],
    ids=str,
)
def test_a_library_is_built_again_for_a_machine_that_cannot_use_it(jetson, change, builds):
    library.find()
    vars(jetson).update(change)
    jetson.add_nvcc(cuda=12)
    assert library.find() == library.find()
    assert jetson.builds() == builds


@pytest.mark.parametrize("gpus, built_for", [([], 75), ([89], 87), ([61, 90], 90)], ids=str)
def test_a_gpu_that_nvcc_does_not_know(jetson, gpus, built_for):
    jetson.driver = _compile.Driver(13, gpus)
    assert library.find() == library.find()
    (link,) = (call for call in jetson.calls() if "-shared" in call)
    assert [word for word in link if "gencode" in word] == [_compile._gencode(str(built_for))]


@pytest.mark.parametrize("gpu, cuda, own", [(90, 13, ["product_sm90a.cu"]), (90, 11, []), (87, 13, [])], ids=str)
def test_one_kernel_gets_hoppers_own_instructions_where_they_exist(jetson, gpu, cuda, own):
    jetson.driver = _compile.Driver(13, [gpu])
    jetson.add_nvcc(cuda=cuda)
    library.find()
    calls = [call for call in jetson.calls() if "-gencode=arch=compute_90a,code=sm_90a" in call]
    assert [Path(call[-3]).name for call in calls] == own
    assert all("-gencode=arch=compute_90,code=compute_90" in call for call in calls)  # for a later GPU


def test_a_library_from_an_image_with_no_gpu_needs_no_compiler_later(jetson):
    jetson.driver = _compile.Driver(0, [])
    __main__.main(["build", "--arch", "sm_87"])
    jetson.add_nvcc().unlink()
    jetson.driver = _compile.Driver(13, [87])
    assert library.load().path.parent.name == "cuda13-sm_87"


def test_an_upgrade_builds_again(jetson):
    write(library._PACKAGED, library_text(["Torch2trtTopK"]))
    before = library.find()
    jetson.upgrade_the_sources()
    assert library.find() not in (before, library._PACKAGED)
    assert jetson.builds() == 2


def test_with_no_tools_an_earlier_versions_library_serves_for_the_plugins_that_it_has(bare):
    released = write(bare.folder / RELEASED, library_text(["Torch2trtTopK"]))
    with pytest.raises(RuntimeError, match=r"plugins \(Torch2trtArgmax\), but .* headers are not in .* fetch"):
        library.load_for(b"\0Torch2trtArgmax\0")
    with pytest.warns(UserWarning, match="from an earlier version, because a new one could not be built"):
        library.load_for(ENGINE)
    assert library.load(["Torch2trtTopK"]).path == released


@pytest.mark.filterwarnings("ignore:torch2trt uses")
def test_the_path_command_and_doctor_name_an_earlier_versions_library(bare, capsys):
    released = write(bare.folder / RELEASED, library_text(["Torch2trtTopK"]))
    __main__.main(["path"])
    assert capsys.readouterr().out == f"{released}\n"
    advice = []
    assert machine._plugins(advice) == f"library {library.load(()).digest}"
    assert "lacks Torch2trtResize" in advice[0]
    assert [claim.split()[0] for claim in trials.of_probes() if "Torch2trt" in claim] == ["Torch2trtTopK"]


def test_the_build_command_renews_the_file_that_the_release_documented(jetson):
    released = write(jetson.folder / RELEASED, library_text(["Torch2trtTopK"]))
    for _ in range(2):
        __main__.main(["build"])
        assert released.resolve() == library.find().resolve()
    jetson.driver = _compile.Driver(13, [80])
    assert _builds.Builds(jetson.tensorrt).of_any_sources() == []


def test_a_named_or_packaged_library_wins(jetson, monkeypatch):
    write(library._PACKAGED, library_text())
    assert library.find() == library._PACKAGED
    monkeypatch.setenv(library.VARIABLE, str(jetson.folder / "mine.so"))
    with pytest.raises(RuntimeError, match=r"TORCH2TRT_PLUGINS is .*mine\.so, which is not a file"):
        library.load_for(ENGINE)
    write(jetson.folder / "mine.so", "not a library")
    with pytest.raises(RuntimeError, match=r"does not load.*Build it again"):
        library.load_for(ENGINE)
    write(jetson.folder / "mine.so", library_text(["Torch2trtTopK"]))
    library.load_for(ENGINE)
    with pytest.raises(library.Unavailable, match=r"mine\.so is from an earlier torch2trt, and lacks Torch2trtArgmax"):
        library.load(["Torch2trtArgmax"])
    assert jetson.calls() == []


def test_the_variables_say_where_the_tools_are(jetson, monkeypatch):
    nvcc, include = jetson.add_nvcc("other", cuda=12), jetson.add_headers("tar/include")
    monkeypatch.setenv("CUDA_HOME", str(nvcc.parents[1]))
    monkeypatch.setenv("TENSORRT_ROOT", str(include.parent))
    assert _builds.Builds("8.5").toolchain()[:2] == (str(nvcc), include)


def test_the_build_command_says_what_is_missing(bare):
    def fails(message, *arguments):
        with pytest.raises(SystemExit, match=message):
            __main__.main(list(arguments))

    fails("TensorRT's headers are not in .* fetch", "path")
    fails("headers of TensorRT 10, but Python has 8", "build", "--include", str(bare.add_headers("ten", 10)))
    bare.add_headers()
    fails("nvcc was not found", "build")
    bare.add_nvcc(cuda=14)
    fails("too new for the driver, which runs CUDA 13", "build")
    bare.add_nvcc()
    fails("'orin' is not a GPU architecture", "build", "--arch", "orin")
