"""Packaging. It imports neither torch nor TensorRT, so it runs before they are installed."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="torch2trt",
    version="1.0.0",
    description="A PyTorch to TensorRT converter: eager's result, or an error that says why and where",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.8",
    packages=[*find_packages(include=["torch2trt", "torch2trt.*"]), "torch2trt.converters"],
    package_dir={"torch2trt": "torch2trt", "torch2trt.converters": "converters"},
    package_data={"torch2trt": ["py.typed"]},
    # JetPack 5's torch calls itself 2.1.0a0. TensorRT is not listed: a Jetson gets it from apt.
    install_requires=["numpy", "torch>=2.1.0a0"],
    extras_require={"rtx": ["tensorrt-rtx"]},
)
