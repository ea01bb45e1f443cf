"""A model that is a file: TorchScript, an exported program, or a pickled module."""

from __future__ import annotations

import argparse
import os
import zipfile
from pathlib import Path
from typing import Any, Mapping
from unittest import mock

import torch

from .._base.capacity import is_out_of_memory
from .._base.errors import warn_caller
from . import machine, pickled, weight_sets, weights
from .outcome import Failure

SUFFIXES = (".pt", ".pth", ".pt2", ".ts", ".jit", ".torchscript", ".ckpt", ".pkl", ".bin", ".safetensors", ".onnx")
_OF_A_SCRIPT, _OF_A_PROGRAM = "constants.pkl", {"archive_format", "serialized_exported_program.json"}
_AS_WEIGHTS = "Name the model's class or factory, and give this file as --weights."


def read(path: Path, options: argparse.Namespace) -> torch.nn.Module:
    """What it is follows from its contents, since people end all three in .pt."""
    if path.suffix.lower() == ".onnx":
        raise Failure(f"{path} is an ONNX model. Give the PyTorch model that it came from, or use trtexec --onnx.")
    if path.suffix == ".py":
        raise Failure(f"Say which class, factory or model in {path} is meant, as in {path}:Net.")
    if path.suffix in (".json", ".safetensors", ".bin") and path.with_name("config.json").is_file():
        raise Failure(f"{path} is one file of a Hugging Face model. Give its folder, {path.parent}{os.sep}.")
    members = _members(path)
    try:
        if _OF_A_SCRIPT in members:
            script: torch.nn.Module = torch.jit.load(os.fspath(path), machine.device())
            return script
        if members & _OF_A_PROGRAM:
            return _exported(path, options.allow_pickle)
    except Exception as error:  # a file from another version of torch can raise any kind
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        advice = "" if options.allow_pickle or _OF_A_SCRIPT in members else " If you trust it, try --allow-pickle."
        raise Failure(f"torch {torch.__version__} cannot load {path}: {reason}{advice}") from error
    key = None if options.weights else options.weights_key
    return _module_in(weights.read(path, options.allow_pickle, ", nor TorchScript or a .pt2"), key, path)


def is_program(path: Path) -> bool:
    """TorchScript or a .pt2, told with none of it loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.rpartition("/")[2] in (_OF_A_SCRIPT, *_OF_A_PROGRAM) for name in archive.namelist())
    except Exception:  # damage can raise any kind, and the file's reader reports it
        return False


def _members(path: Path) -> set[str]:
    """The names in its archive. A program that calls torchvision's ops loads only once those are registered."""
    with open(path, "rb") as file:
        weights.check_intact(file, path)
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        if any(b"ops.torchvision." in archive.read(x) for x in archive.namelist() if x.endswith((".py", ".json"))):
            machine.imported("torchvision", f"Reading {path}")
        return {name.rpartition("/")[2] for name in archive.namelist()}


def _exported(path: Path, allow_pickle: bool) -> torch.nn.Module:
    """torch unpickles parts of the archive with no restriction, unless this variable is set."""
    variables = {} if allow_pickle else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    with mock.patch.dict(os.environ, variables), open(path, "rb") as file:
        program = torch.export.load(file)
    if any(node.meta["val"].device.type != machine.device() for node in program.graph.nodes if _is_tensor(node)):
        passes = machine.imported("torch.export.passes", f"Moving {path} to {machine.device()}")
        program = passes.move_to_device_pass(program, machine.device())  # its ops name their devices
    module: torch.nn.Module = program.module()
    return module


def _is_tensor(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _module_in(saved: Any, key: str | None, path: Path) -> torch.nn.Module:
    if isinstance(saved, Mapping) and isinstance(saved.get("engine"), (bytes, bytearray)):
        raise Failure(f"{path} holds an engine already. Give the PyTorch model, or see torch2trt inspect.")
    if (first := next(pickled.modules_in(saved), None)) is None:
        raise Failure(f"{path} holds no model's code, only data such as weights. {_AS_WEIGHTS}")
    own = pickled.unwrapped(first).state_dict(keep_vars=True)
    found = first if saved is first and key is None else weight_sets.chosen(saved, key, own, path)
    if not isinstance(found, torch.nn.Module):
        raise Failure(f"What was chosen in {path} is only weights. {_AS_WEIGHTS}")
    model: torch.nn.Module = pickled.unwrapped(found)
    # Trainers halve a checkpoint to save space. A model that was saved by itself is in the dtype that it ran in.
    if saved is not first and any(x.dtype == torch.float16 for x in model.parameters()):
        warn_caller(f"{path} stores its model in float16. It is converted as float32: pass --fp16 for half precision.")
        model.float()
    return model
