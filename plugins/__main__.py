"""Builds the plugin library, or prints where it is."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from torch2trt._trt.plugins import library

from . import _compile


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch2trt.plugins", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help="compile the library with this machine's nvcc and TensorRT headers")
    build.add_argument("--include", type=Path, help="the folder with NvInferRuntime.h")
    build.add_argument("--arch", nargs="+", help="GPUs to build for, such as sm_87; by default this machine's")
    commands.add_parser("path", help="print the library's path, for C++, trtexec and Triton")
    options = parser.parse_args(arguments)
    try:
        if options.command == "path":
            print(library.find())
            return
        output = library.cached_path()
        _compile.build(output, options.include, options.arch, library.tensorrt_major())
    except (_compile.CompileError, library.Unavailable, ImportError, OSError) as error:
        sys.exit(f"torch2trt.plugins: {error}")
    print(output)
    if library.find() != output:
        print(f"{library.find()} is used in its place, because {library.VARIABLE} is set.", file=sys.stderr)


if __name__ == "__main__":
    main()
