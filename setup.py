"""Packaging. It imports neither torch nor TensorRT, so it runs before they are installed."""

import runpy
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup

ROOT = Path(__file__).resolve().parent
compiler = runpy.run_path(str(ROOT / "plugins" / "_compile.py"))
library = ROOT / "torch2trt" / "_plugins" / "libtorch2trt_ops.so"

if "--plugins" in sys.argv:
    sys.argv.remove("--plugins")
    try:
        compiler["build"](library)
    except compiler["CompileError"] as error:
        sys.exit(f"The plugins could not be built: {error}")


class Torch2trt(Distribution):
    def has_ext_modules(self):  # a wheel with the library is for one platform
        return library.exists()


setup(
    name="torch2trt",
    version="1.0.0",
    description="A PyTorch to TensorRT converter: eager's result, or an error that says why and where",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.8",
    packages=[*find_packages(include=["torch2trt", "torch2trt.*"]), "torch2trt.converters", "torch2trt.plugins"],
    package_dir={"torch2trt": "torch2trt", "torch2trt.converters": "converters", "torch2trt.plugins": "plugins"},
    package_data={
        "torch2trt": ["py.typed"],
        "torch2trt._plugins": ["*.so"],
        "torch2trt.plugins": ["kernels/*", "wrappers/*", "CMakeLists.txt"],
    },
    distclass=Torch2trt,
    # JetPack 5's torch calls itself 2.1.0a0. TensorRT is not listed: a Jetson gets it from apt.
    install_requires=["numpy", "torch>=2.1.0a0"],
    extras_require={"rtx": ["tensorrt-rtx"]},
)
