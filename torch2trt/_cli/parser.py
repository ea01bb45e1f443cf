"""The command's arguments."""

from __future__ import annotations

import argparse
import ast
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Sequence

from .. import __version__
from . import shapes
from .outcome import Failure

_EXIT_CODES = (
    "Exit codes: 0 done, 1 the engine differs from eager, 2 a mistake in the arguments, files or model's code, "
    "3 the model cannot be converted, 4 this machine lacks a GPU, TensorRT, a package or memory, 5 anything else."
)
_MODEL = "package.module:name or file.py:name of a class, a factory or a model; or a torchvision or timm name"
_FILE = "a checkpoint, a plain engine or the folder of an export"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, epilog=_EXIT_CODES, **settings)

    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}\nSee {self.prog} --help.")


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="torch2trt", description="Converts PyTorch models to TensorRT, and checks the engines.")
    parser.add_argument("--version", action="version", version=f"torch2trt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        added.add_argument("--json", action="store_true", help="print one JSON document, for an error too")
        return added

    convert = command("convert", "convert a model and save the engine")
    convert.add_argument("model", help=_MODEL)
    convert.add_argument("-o", "--output", required=True, help="model.pth, model.engine, or folder/ for an export")
    _add_model_and_inputs(convert)
    _add_conversion(convert)

    verify = command("verify", "compare a saved engine with eager PyTorch")
    verify.add_argument("file", type=_path, help=_FILE)
    verify.add_argument("model", help=_MODEL)
    _add_model_and_inputs(verify)

    bench = command("bench", "time a saved engine, beside eager PyTorch if the model is given")
    bench.add_argument("file", type=_path, help=_FILE)
    bench.add_argument("model", nargs="?", help=_MODEL)
    _add_model_and_inputs(bench)
    bench.add_argument("--warmup", type=partial(_count, 0), default=20, metavar="N", help="untimed calls (20)")
    bench.add_argument("--runs", type=partial(_count, 1), default=200, metavar="N", help="timed calls (200)")

    command("inspect", "describe a saved engine").add_argument("file", type=_path, help=_FILE)
    command("doctor", "check this machine, and print a report to paste into a bug")

    # --json may come before the command's name, too.
    return parser.parse_args(shapes.rejoined([word for word in words if word != "--json"]))


def _add_model_and_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--weights", type=_path, metavar="FILE", help="a state dict, a training checkpoint or a safetensors file")
    add("--weights-key", metavar="KEY", help="which set of weights to take, such as ema, where the file has several")
    add("--pretrained", action="store_true", help="download the weights of a torchvision or timm model")
    purpose = "an argument of the class or factory, such as num_classes=21"
    add("--model-arg", type=_keyword, action="append", default=[], metavar="NAME=VALUE", help=purpose)
    add("--allow-pickle", action="store_true", help="read weights or inputs whose file may run code")
    add = parser.add_argument_group("its inputs").add_argument
    forms = "1x3x224x224, 1x128:int64, 1..8x3x224x224 for a range, mask=1x128:bool by keyword"
    add(shapes.OPTION, type=shapes.parse, action="extend", default=[], help=f"one for each input: {forms}")
    add("--inputs", type=_path, metavar="FILE", help="a tensor, or a list or dict of arguments, from torch.save")


def _add_conversion(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the conversion").add_argument

    def switch(name: str, on: str, off: str) -> None:
        add(f"--{name}", action="store_true", default=None, help=on)
        add(f"--no-{name}", action="store_false", default=None, dest=name.replace("-", "_"), help=off)

    add("--fp16", action="store_true", help="compute in half precision where that is safe")
    purpose, names = "submodules that --fp16 leaves alone", partial(str.split, sep=",")
    add("--keep-float32", type=names, action="extend", default=[], metavar="NAME[,NAME]", help=purpose)
    switch("widen-sums", "make the sums that matter in float32, on any GPU", "leave all sums in half, for speed")
    add("--resize", choices=["auto", "exact-layers", "plugin"], default="auto", help="force a route for resizes")
    switch("plugins", "use the plugins at any size, or fail", "make an engine that needs no library")
    add("--workspace-limit", type=partial(_count, 0), metavar="BYTES", help="the most scratch memory for a layer")
    purpose = "5 searches longest. From TensorRT 8.6"
    add("--optimization-level", type=int, choices=range(6), metavar="0..5", help=purpose)
    add("--for-profiling", action="store_true", help="keep the layers' details, at some cost to each launch")
    add("--target", metavar="GPU", help="with TensorRT-RTX, the GPU to build for, such as sm_89")
    add("--no-verify", action="store_false", dest="verify", help="skip the comparison with eager")


def _path(text: str) -> Path:
    if not (path := Path(text).expanduser()).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path


def _count(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least {least}")
    return int(text)


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text} is not like num_classes=21")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except (ValueError, SyntaxError):
        return name, value
