"""Builds the plugin library, or prints where it is."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from torch2trt._trt.plugins import library

from . import _builds, _fetch


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch2trt.plugins", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    fetch = commands.add_parser("fetch", help="download nvcc and TensorRT's headers where they are missing, and build")
    fetch.add_argument("--mirror", default=_fetch.REPOSITORY, metavar="URL", help="in the place of %(default)s")
    build = commands.add_parser("build", help="compile the library now, with this machine's nvcc and TensorRT headers")
    build.add_argument("--include", type=Path, help="the folder with NvInferRuntime.h")
    for command in (fetch, build):
        command.add_argument("--arch", nargs="+", help="GPUs to build for, such as sm_87; by default this machine's")
    commands.add_parser("path", help="print the library's path, for C++, trtexec and Triton; it is built if need be")
    options = parser.parse_args(arguments)
    try:
        if options.command == "path":
            print(library.find(()))
            return
        builds = _builds.Builds(library.tensorrt_version())
        if options.command == "fetch":
            print(f"TensorRT's headers: {_fetch.headers(builds, options.mirror)}", file=sys.stderr)
            print(f"The compiler: {_fetch.compiler()}", file=sys.stderr)
        print(builds.new(vars(options).get("include"), options.arch))
    except (_builds.CompileError, library.Unavailable, ImportError, OSError) as error:
        sys.exit(f"torch2trt.plugins: {error}")
    if chosen := os.environ.get(library.VARIABLE):
        print(f"{chosen} is used in its place, because {library.VARIABLE} is set.", file=sys.stderr)


if __name__ == "__main__":
    main()
