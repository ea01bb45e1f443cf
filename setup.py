"""Packaging. It imports neither torch nor TensorRT, so it runs before they are installed.

Its syntax is Python 2.7's too, so that each of JetPack 4's interpreters gets as far as the message below.
"""

import sys

if sys.version_info < (3, 8):
    sys.exit(
        "This torch2trt needs Python 3.8 or later, and this is Python {}.{}.\n"
        "JetPack 4 is too old for it, even with a newer Python, because its TensorRT is older than 8.5.\n"
        "  On JetPack 4, use NVIDIA's torch2trt: https://github.com/NVIDIA-AI-IOT/torch2trt\n"
        "  A Xavier can be upgraded to JetPack 5. On JetPack 5 or later, install with: python3 -m pip install .".format(
            *sys.version_info
        )
    )

import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
LIBRARY = ROOT / "torch2trt" / "_trt" / "plugins" / "libtorch2trt_ops.so"
WITH_PLUGINS = "--plugins" in sys.argv

if WITH_PLUGINS:
    sys.argv.remove("--plugins")
    compiler = runpy.run_path(str(ROOT / "plugins" / "_compile.py"))
    try:
        compiler["build"](LIBRARY)
    except compiler["CompileError"] as error:
        sys.exit("The plugins could not be built: " + str(error))


class Torch2trt(Distribution):
    def has_ext_modules(self):  # a wheel with the library is for one platform
        return WITH_PLUGINS


class BuildAfresh(build_py):
    """setuptools packs whatever an earlier build left in its folders, deleted modules included."""

    def run(self):
        for pattern in ("lib", "lib.*", "bdist.*"):
            for folder in (ROOT / "build").glob(pattern):
                shutil.rmtree(folder)
        build_py.run(self)


setup(
    name="torch2trt",
    version="1.1.0",
    description="A PyTorch to TensorRT converter: eager's result, or an error that says why and where",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.8",
    packages=find_packages(include=["torch2trt*"])
    + ["torch2trt." + name for name in find_packages(include=["converters*", "plugins"])],
    package_dir={"torch2trt": "torch2trt", "torch2trt.converters": "converters", "torch2trt.plugins": "plugins"},
    package_data={
        "torch2trt": ["py.typed"],
        "torch2trt._runtime": ["*.ptx"],
        "torch2trt._trt.plugins": [LIBRARY.name] if WITH_PLUGINS else [],
        "torch2trt.plugins": [
            "CMakeLists.txt",
            "compiler.txt",
            "headers.json",
            "kernels/*.cu",
            "kernels/*.cuh",
            "kernels/*.h",
            "wrappers/*.cpp",
            "wrappers/*.h",
        ],
    },
    entry_points={
        "console_scripts": ["torch2trt = torch2trt._cli:run"],
        "torch_dynamo_backends": ["torch2trt = torch2trt._tools.dynamo:backend"],
    },
    zip_safe=False,
    distclass=Torch2trt,
    cmdclass={"build_py": BuildAfresh},
    # On a Jetson, TensorRT comes from apt, and pip must never swap NVIDIA's torch for one that cannot use the GPU.
    # NVIDIA's builds of torch have versions such as 2.1.0a0.
    install_requires=["numpy", 'torch>=2.1.0a0; "tegra" not in platform_release'],
    extras_require={"rtx": ["tensorrt-rtx"], "onnx": ["onnx"]},
)
