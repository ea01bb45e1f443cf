"""The command's arguments."""

from __future__ import annotations

import argparse
import ast
import contextlib
import re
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
_MODEL = (
    "a TorchScript, .pt2 or pickled file; package.module:name or file.py:name of a class, a factory or a model; "
    "a torchvision or timm name; or a Hugging Face folder or name"
)
_DATA = "a .npy, a .npz, a file from torch.save, an image, or a folder of them"
_FILE = "a checkpoint, a plain engine or the folder of an export"
_OUTPUT = "model.pth, model.engine, or folder/ for an export"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, epilog=_EXIT_CODES, **settings)

    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}. See {self.prog} --help.")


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
    convert.add_argument("-o", "--output", required=True, help=_OUTPUT)
    _add_model_and_inputs(convert)
    _add_conversion(convert)
    _add_serving(convert)

    refit = command("refit", "give a refittable engine the weights of a model, without a build")
    refit.add_argument("file", type=_path, help="a checkpoint from convert --refittable")
    refit.add_argument("model", help=_MODEL)
    refit.add_argument("-o", "--output", required=True, help=_OUTPUT)
    refit.add_argument("--no-verify", action="store_false", dest="verify", help="skip the comparison with eager")
    _add_model_and_inputs(refit)
    _add_serving(refit)

    check = command("check", "say whether a model converts, and with --dla what a DLA would take. It needs no GPU")
    check.add_argument("model", help=_MODEL)
    _add_model_and_inputs(check)
    _add_conversion(check)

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
    add("--pretrained", action="store_true", help="download the weights of a torchvision, timm or Hugging Face name")
    purpose = "an argument of the class or factory, such as num_classes=21"
    add("--model-arg", type=_keyword, action="append", default=[], metavar="NAME=VALUE", help=purpose)
    add("--allow-pickle", action="store_true", help="read a model, weights or inputs whose file may run code")
    add = parser.add_argument_group("its inputs").add_argument
    forms = "1x3x224x224, 1x128:int64, 1..8x3x224x224 for a range, mask=1x128:bool by keyword"
    add(shapes.OPTION, type=shapes.parse, action="extend", default=[], help=f"one for each input: {forms}")
    add("--inputs", type=_path, metavar="PATH", help=f"real values: {_DATA}")
    add = parser.add_argument_group("how it takes an image, which is (pixel * scale - mean) / std").add_argument
    add("--scale", type=_number, metavar="NUMBER", help="1/255, or 1 for pixels from 0 to 255")
    add("--mean", type=_numbers, nargs="+", action="extend", metavar="R,G,B", help="in the model's order of channels")
    add("--std", type=_numbers, nargs="+", action="extend", metavar="R,G,B", help="or one number for all")
    add("--bgr", action="store_true", default=None, help="the model's channels are blue, green and red")


def _add_conversion(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the conversion").add_argument

    def switch(name: str, on: str, off: str) -> None:
        add(f"--{name}", action="store_true", default=None, help=on)
        add(f"--no-{name}", action="store_false", default=None, dest=name.replace("-", "_"), help=off)

    def names(name: str, purpose: str, default: list[str] | None = None) -> None:
        add(name, type=_names, action="extend", default=default, metavar="NAME[,NAME]", help=purpose)

    add("--fp16", action="store_true", help="compute in half precision where that is safe")
    names("--keep-float32", "submodules that --fp16 and --int8 leave alone", default=[])
    switch("widen-sums", "make the sums that matter in float32, on any GPU", "leave all sums in half, for speed")
    add("--resize", choices=["auto", "exact-layers", "plugin"], default="auto", help="force a route for resizes")
    switch("plugins", "use the plugins at any size, or fail", "make an engine that needs no library")
    add("--workspace-limit", type=partial(_count, 0), metavar="BYTES", help="the most scratch memory for a layer")
    purpose = "5 searches longest. From TensorRT 8.6"
    add("--optimization-level", type=int, choices=range(6), metavar="0..5", help=purpose)
    add("--for-profiling", action="store_true", help="keep the layers' details, at some cost to each launch")
    add("--refittable", action="store_true", help="let the refit command give the checkpoint other weights")
    add("--target", metavar="GPU", help="with TensorRT-RTX, the GPU to build for, such as sm_89")
    add("--no-verify", action="store_false", dest="verify", help="skip the comparison with eager")
    add("--no-build-cache", action="store_false", dest="build_cache", help="neither reuse nor keep timings and engines")
    add("--max-batch-size", type=partial(_count, 1), metavar="N", help="let axis 0 of every input range from 1 to N")
    purpose = "all inputs' shapes, in place of --shape. Repeat it to tune one engine for each"
    add(shapes.PROFILE, type=shapes.parse, action="append", metavar="SHAPES", help=purpose)
    names("--input-names", "the engine's names for its inputs, in the order that you give those")
    names("--output-names", "those for its outputs, in the order that the model returns them")
    add("--onnx", action="store_true", help="go through PyTorch's ONNX exporter")
    add("--onnx-opset", type=partial(_count, 1), metavar="N", help="the exporter's opset")
    add("--avg-timing-iterations", type=partial(_count, 0), metavar="N", help="how often each kernel is timed")
    add("--log-level", type=str.lower, choices=["error", "warning", "info", "verbose"], help="of TensorRT's messages")

    add = parser.add_argument_group("INT8").add_argument
    add("--int8", action="store_true", help="quantise convolutions and linear layers")
    add("--calibration", type=_path, metavar="PATH", help=f"the inputs to measure on, by default --inputs: {_DATA}")
    add("--calibration-cache", type=_new_path, metavar="FILE", help="keeps the calibration, and stands in for the data")
    add("--calibration-algorithm", choices=["entropy", "minmax"], help="minmax clips no value")
    add("--int8-route", choices=["auto", "calibrator", "qdq"], default="auto", help="TensorRT's calibrator, or Q/DQ")
    purpose = "the error that INT8 may give a result, such as 0.01 or 1%%. Sensitive layers stay in floats to meet it"
    add("--int8-tolerance", type=_share, metavar="SHARE", help=purpose)

    add = parser.add_argument_group("a Jetson's DLA").add_argument
    add("--dla", action="store_true", help="place every layer on it")
    names("--on-dla", "place only these submodules on it", default=[])
    names("--on-gpu", "keep these submodules off it", default=[])
    add("--dla-core", type=partial(_count, 0), metavar="N", help="which DLA (0)")
    add("--no-gpu-fallback", action="store_false", dest="gpu_fallback", help="fail if a layer cannot run on it")


def _add_serving(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving, for which --output is a folder")
    add = group.add_mutually_exclusive_group().add_argument
    add("--triton", metavar="NAME", help="add a version of this model to a Triton repository")
    add("--deepstream", action="store_true", help="write nvinfer.txt too. It needs --scale")
    purpose = "leave the checks to the client, and write no NAME_checked"
    group.add_argument("--no-triton-checks", action="store_false", dest="triton_checks", help=purpose)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _number(text: str) -> float:
    above, slash, below = text.partition("/")
    try:
        return float(above) / float(below if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text} is not a number such as 0.5 or 1/255") from None


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return share
    raise argparse.ArgumentTypeError(f"{text} is not a share from 0 to 1, such as 0.01 or 1%")


def _numbers(text: str) -> list[float]:
    """Also of a list that was pasted from Python, and that the shell has split."""
    return [_number(part) for part in re.split(r"[\s,;()\[\]]+", text) if part]


def _new_path(text: str) -> Path:
    return Path(text).expanduser()


def _path(text: str) -> Path:
    if not (path := _new_path(text)).exists():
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
