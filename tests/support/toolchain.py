"""A machine with TensorRT 8.5, whose nvcc takes no time and whose "libraries" only list the plugins that they have."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

from torch2trt import _trt
from torch2trt._trt.plugins import library
from torch2trt._trt.plugins.settings import KINDS
from torch2trt.plugins import _builds, _compile

PATIENCE = 120  # seconds, and only a failing test waits for them
RELEASED = f"cache/torch2trt/plugins/tensorrt-8/{library.FILE_NAME}"  # where version 1.0.0 built the library
NVCC = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {cuda}.0"; exit;;
  --list-gpu-arch) printf 'compute_%s\\n' 75 80 87 90; exit;;
esac
echo "$$ $*" >> {folder}/calls
for word; do case "$word" in *.cu|*.cpp) test -f "$word" || exit 1;; esac; done
while test -e {folder}/hold; do sleep 0.02; done
if test -e {folder}/fail; then printf 'a remark\\nkernel.cu(7): error: no such thing\\nand more\\n'; exit 1; fi
echo "{contents}" > "$word"
"""


def library_text(names=KINDS, major=8):
    return " ".join([*names, f"libnvinfer.so.{major}"])


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def wait_until(is_so):
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Machine:
    """It starts with no tools. While a file `hold` is in its folder nvcc waits, and while `fail` is it fails."""

    def __init__(self, folder, patch):
        self.folder, self.patch, self.registered = Path(folder), patch, set()
        self.driver, self.tensorrt = _compile.Driver(13, [87]), "8.5.2"
        for name in (library.VARIABLE, "CUDA_HOME", "TENSORRT_ROOT"):
            patch.delenv(name, raising=False)
        patch.setenv("XDG_CACHE_HOME", str(self.folder / "cache"))
        patch.setenv("LD_LIBRARY_PATH", f"{self.folder}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}")
        for major in (8, 10):
            write(self.folder / "lib" / f"libnvinfer.so.{major}")
        which = _compile.shutil.which
        patch.setattr(_compile.shutil, "which", lambda name: None if name == "nvcc" else which(name))
        patch.setattr(_compile, "_SYSTEM_CUDA", self.folder / "cuda")
        patch.setattr(_compile, "_SYSTEM_HEADERS", [self.folder / "include"])
        patch.setattr(_compile, "find_driver", lambda: self.driver)
        patch.setattr(_builds, "torchs_cuda", lambda: 13)
        patch.setattr(_trt, "has_plugins", lambda: True)
        patch.setattr(library, "tensorrt_version", lambda: self.tensorrt)
        patch.setattr(library, "_PACKAGED", self.folder / "package" / library.FILE_NAME)
        patch.setattr(library, "ctypes", SimpleNamespace(CDLL=self._open))
        patch.setattr(library, "creator", lambda name: name in self.registered)
        self.restart()

    def restart(self):
        """Forgets what a new process would not know."""
        self.registered.clear()
        self.patch.setattr(library, "_loaded", [])
        self.patch.setattr(_builds, "_failures", {})

    def _open(self, path):
        if not library.linked_tensorrt(data := Path(path).read_bytes()):
            raise OSError("invalid ELF header")
        self.registered.update(library.named_in(data))

    def nvcc_text(self, cuda=13):
        return NVCC.format(cuda=cuda, folder=self.folder, contents=library_text())

    def add_nvcc(self, home="cuda", cuda=13):
        path = write(self.folder / home / "bin" / "nvcc", self.nvcc_text(cuda))
        path.chmod(0o755)
        return path

    def add_headers(self, folder="include", major=8):
        write(self.folder / folder / "NvInferRuntime.h")
        return write(self.folder / folder / "NvInferVersion.h", f"#define NV_TENSORRT_MAJOR {major}\n").parent

    def calls(self):
        """Each is nvcc's process id, and its arguments."""
        path = self.folder / "calls"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def builds(self):
        return sum("-shared" in call for call in self.calls())

    def upgrade_the_sources(self):
        self.patch.setattr(_builds, "_source_digest", lambda: "of a later version")
