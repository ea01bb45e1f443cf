"""`python -m torch2trt.plugins fetch`, against a server and a wheel of these tests' own."""

import hashlib
import json
import os
import re
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.toolchain import write
from torch2trt._trt.plugins import library
from torch2trt.plugins import __main__, _builds, _compile, _fetch

FILES = {"NvInferRuntime.h": b"// the plugins' interface\n", "NvInferVersion.h": b"#define NV_TENSORRT_MAJOR 8\n"}
PINNED = json.loads(_fetch.HEADERS.read_text())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        data = FILES[self.path.rpartition("/")[2]]
        fault = self.server.fault if len(self.server.asked) == len(FILES) else None
        if fault == "missing":
            return self.send_error(404)
        self.send_response(200)
        self.send_header(*(("Transfer-Encoding", "chunked") if fault == "garbled" else ("Content-Length", len(data))))
        self.end_headers()
        self.wfile.write({"changed": data.swapcase(), "truncated": data[:9]}.get(fault, data))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(bare, monkeypatch):
    """Neither the headers nor pip can reach another."""
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()}
    pins = json.dumps({"8": {"commit": "c0ffee", "sha256": checksums}})
    monkeypatch.setattr(_fetch, "HEADERS", write(bare.folder / "headers.json", pins))
    variables = {"no_proxy": "*", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": bare.folder, "PIP_CONFIG_FILE": os.devnull}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.asked, made.fault = [], None
        monkeypatch.setattr(_fetch, "REPOSITORY", f"http://127.0.0.1:{made.server_port}")
        thread = threading.Thread(target=made.serve_forever, args=[0.01])
        thread.start()
        yield made
        made.shutdown()
        thread.join()


@pytest.fixture
def wheel(bare, monkeypatch):
    path, about = bare.folder / "test_nvcc-1-py3-none-any.whl", "test_nvcc-1.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(bare.add_nvcc("in the wheel"), "nvidia/cu13/bin/nvcc")
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: test-nvcc\nVersion: 1\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")
    pin = f"test-nvcc==1 --hash=sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
    monkeypatch.setattr(_fetch, "PACKAGES", write(bare.folder / "compiler.txt", pin))
    return path


def kept(machine):
    return [path for path in (machine.folder / "cache").rglob("*") if path.is_file()]


def test_one_command_gets_the_tools_and_later_builds_use_them(bare, server, wheel, capsys):
    bare.add_headers(major=10)
    bare.add_nvcc(cuda=11)
    __main__.main(["fetch"])
    assert capsys.readouterr().out == f"{library.find()}\n"
    wheel.unlink()
    __main__.main(["fetch"])
    bare.upgrade_the_sources()
    assert library.load().path.parent.name == "cuda13-sm_87"
    assert server.asked == [f"/c0ffee/include/{name}" for name in FILES]
    assert bare.builds() == 3


def test_a_machine_that_has_the_tools_downloads_nothing(jetson, server):
    __main__.main(["fetch"])
    assert (server.asked, jetson.builds(), _builds.compiler_folder().exists()) == ([], 1, False)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("changed", "28 bytes that do not have the pinned checksum"),
        ("truncated", "9 bytes that do not have the pinned checksum"),
        ("garbled", "could not be fetched"),
        ("missing", "could not be fetched: HTTP Error 404"),
    ],
)
def test_one_bad_header_and_none_is_kept(bare, server, fault, message):
    server.fault = fault
    with pytest.raises(SystemExit, match=f"NvInferVersion.h .*{message}"):
        __main__.main(["fetch"])
    assert kept(bare) == []


def test_a_damaged_header_is_fetched_again(bare, server):
    bare.add_nvcc()
    __main__.main(["fetch"])
    damaged = write(_builds.Builds("8.5").fetched_headers / "NvInferRuntime.h", "// the plug")
    __main__.main(["fetch"])
    assert damaged.read_bytes() == FILES[damaged.name]


def test_with_no_network_it_says_what_else_to_do(bare):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match=r"could not be fetched: .*refused.*set TENSORRT_ROOT"):
            __main__.main(["fetch", "--mirror", f"http://127.0.0.1:{unanswered.getsockname()[1]}/"])
    assert kept(bare) == []


def test_a_wheel_with_another_checksum_is_not_installed(bare, wheel, capfd):
    bare.add_headers()
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("another file", "")
    with pytest.raises(SystemExit, match="pip could not get nvcc"):
        __main__.main(["fetch"])
    assert "DO NOT MATCH THE HASHES" in capfd.readouterr().err
    assert kept(bare) == []


@pytest.mark.parametrize("torchs, drivers, older", [(12, 13, "torch"), (13, 12, "the driver")])
def test_the_compiler_is_no_newer_than_torchs_cuda_or_the_drivers(bare, monkeypatch, torchs, drivers, older):
    monkeypatch.setattr(_builds, "torchs_cuda", lambda: torchs)
    bare.driver = _compile.Driver(drivers, [87])
    with pytest.raises(SystemExit, match=f"only from CUDA 13, and {older} is for CUDA 12. Install that CUDA toolkit"):
        __main__.main(["fetch"])
    bare.add_nvcc(_builds.compiler_folder() / "nvidia" / "cu13")
    bare.add_nvcc(cuda=12)
    __main__.main(["fetch"])
    assert library.find().parent.name == "cuda12-sm_87"


def test_a_tensorrt_whose_headers_are_not_pinned(bare):
    bare.tensorrt = "9.3.0"
    with pytest.raises(SystemExit, match="no headers are known for TensorRT 9"):
        __main__.main(["fetch"])


def test_each_supported_tensorrt_is_pinned_to_a_commit():
    assert list(PINNED) == ["8", "10", "11"]
    for pins in PINNED.values():
        assert re.fullmatch("[0-9a-f]{40}", pins["commit"])
        assert set(pins["sha256"]) > set(FILES)
