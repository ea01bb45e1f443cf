"""Weights as people save them."""

from __future__ import annotations

import inspect
import pickle
import re
import shlex
from pathlib import Path
from typing import IO, Any, Mapping, Sequence

import torch

from .._base import files
from .._base.capacity import is_out_of_memory
from .._base.errors import dtype_name
from . import machine
from .outcome import Failure
from .weight_sets import KEYS_SHOWN, State, as_named_in, listed

_ARGUMENT_KEYS = ("hyper_parameters", "hparams", "model_args", "model_kwargs")
_OTHER_ARGUMENTS = "If the model was made with other arguments, give them as in --model-arg num_classes=21."
_ZIP_START, _PICKLE_START, _TAR_MARK = b"PK", b"\x80", b"ustar"
_TORCH_MARK = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # which begins its format from before 1.6
_MARK_END = 23  # in any protocol. A plain pickle has the mark too, further in, with each tensor
_OTHER_FILES = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is only a pointer of Git LFS. Fetch the file with git lfs pull",
    rb"(?i)\s*<(!doctype|html)": "is a web page. Download the file itself",
    rb"\x93NUMPY": "is an array of NumPy, which is for --inputs",
    rb"\x1f\x8b": "is compressed by gzip. Unpack it",
}


def read(path: Path, allow_pickle: bool, others: str = "") -> Any:
    """A safetensors file, one from `torch.save`, or a plain pickle. `others` says what else the caller takes."""
    with open(path, "rb") as file:
        start = file.read(512)
        is_safetensors = start[8:9] == b"{" and start[7] == 0  # after the header's length
        if not (is_safetensors or start.startswith((_ZIP_START, _PICKLE_START)) or _TAR_MARK in start):
            known = (what for pattern, what in _OTHER_FILES.items() if re.match(pattern, start))
            raise Failure(f"{path} {next(known, f'is not from torch.save or safetensors{others}')}.")
        is_plain = not is_safetensors and start.startswith(_PICKLE_START) and _TORCH_MARK not in start[:_MARK_END]
        if is_plain and not allow_pickle:
            raise Failure(f"{path} is a pickle, and reading that can run code. If you trust it, pass --allow-pickle.")
        reader = machine.imported("safetensors.torch", f"Reading {path}") if is_safetensors else None
        check_intact(file, path)
        try:
            if is_plain:
                return pickle.load(file)
            return reader.load_file(path) if reader else torch.load(file, "cpu", weights_only=not allow_pickle)
        except Exception as error:  # a damaged file can raise any kind
            if is_out_of_memory(error):
                raise
            if found := re.search(r"Unsupported (?:class|global: GLOBAL) (\S+)", str(error)):
                raise Failure(
                    f"{path} holds a {found[1]}, and reading that can run code. "
                    "If you trust the file, pass --allow-pickle."
                ) from error
            if isinstance(error, (ImportError, AttributeError)) and allow_pickle:
                raise Failure(
                    f"{path} needs code that cannot be imported: {error}. Install its package, or run this in the "
                    "folder that has it. For a class of __main__, save the state_dict() and give that as --weights."
                ) from error
            if allow_pickle or reader:
                raise Failure(f"{path} cannot be read. {type(error).__name__}: {error}") from error
            raise Failure(
                f"{path} is damaged, is not from torch.save or safetensors, or holds more than tensors. "
                "In the last case, and if you trust it, pass --allow-pickle."
            ) from error


def check_intact(file: IO[bytes], path: Path) -> None:
    try:
        files.check_archive(file)
    except MemoryError:
        raise
    except Exception as error:  # damage to the archive's directory can raise any kind
        raise Failure(f"{path} is damaged or truncated: {error}. Copy it again from its source.") from error


def load_into(model: torch.nn.Module, found: Any, path: Path) -> None:
    """Every key of the model and of the file must find its partner."""
    own = model.state_dict(keep_vars=True)
    state = as_named_in(own, found)
    _check_dtypes(state, own, path)
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        lines = str(error).splitlines()[1:]
        raise _misfit(path, [line.strip() for line in lines[:KEYS_SHOWN]] or [str(error)]) from error
    # safetensors keeps one name of weights that are tied.
    loaded = {id(own[key]) for key in state if key in own}
    missing = [key for key in missing if id(own.get(key)) not in loaded]
    if missing or unexpected:
        sides = ("Only the model has", missing), ("Only the file has", unexpected)
        raise _misfit(path, [f"{side} {listed(keys)}." for side, keys in sides if keys])


def _check_dtypes(state: State, own: State, path: Path) -> None:
    """`load_state_dict` casts anything to anything."""
    tensors = {key: value for key, value in state.items() if torch.is_tensor(value) and torch.is_tensor(own.get(key))}
    reasons = [
        f"{key} is {dtype_name(value.dtype)} in the file and {dtype_name(own[key].dtype)} in the model, {loss}."
        for key, value in tensors.items()
        if not key.endswith("num_batches_tracked") and (loss := _loss(value, own[key].dtype))
    ]
    if reasons:
        raise _misfit(path, reasons[:KEYS_SHOWN], "Save the weights in the model's own dtypes.")


def _loss(value: torch.Tensor, dtype: torch.dtype) -> str | None:
    if value.dtype == dtype or dtype.is_complex:
        return None
    if value.is_complex() or value.is_quantized or (dtype.is_floating_point and not value.is_floating_point()):
        return "so its values were cut or quantised"
    cast = value.to(dtype)
    if dtype.is_floating_point:
        return "where it overflows" if (cast.isinf() & ~value.double().isinf()).any() else None
    return None if torch.equal(cast.to(value.dtype), value) else "which cannot hold its values"


def check_recorded_arguments(
    saved: Any, parameters: Mapping[str, inspect.Parameter], given: Mapping[str, Any], path: Path
) -> None:
    """A training checkpoint may say what its model was made with, and a default must not stand in for that."""
    records = [saved.get(key) for key in _ARGUMENT_KEYS if isinstance(saved, Mapping)]
    recorded: Mapping[str, Any] = next((record for record in records if isinstance(record, Mapping)), {})
    for key, parameter in parameters.items():
        value, default = recorded.get(key), parameter.default
        if key not in given and isinstance(value, (int, float, str)) and value != default:
            raise Failure(
                f"{path} records that its model was made with {key}={value!r}, and the default is {default!r}. "
                f"Say which, as in --model-arg {shlex.quote(f'{key}={value!r}')}."
            )


def _misfit(path: Path, reasons: Sequence[str], advice: str = _OTHER_ARGUMENTS) -> Failure:
    return Failure("\n  ".join([f"The weights in {path} do not fit the model.", *reasons]) + f"\n{advice}")
