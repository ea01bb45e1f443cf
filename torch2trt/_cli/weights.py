"""Weights as people save them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch

from . import machine
from .outcome import Failure

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_KEYS_SHOWN = 5


def read(path: Path, allow_pickle: bool) -> Any:
    """A safetensors file, or one from `torch.save`."""
    with open(path, "rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
        reader = machine.imported("safetensors.torch", f"Reading {path}") if is_safetensors else None
        file.seek(0)
        try:
            return reader.load_file(path) if reader else torch.load(file, "cpu", weights_only=not allow_pickle)
        except MemoryError:
            raise
        except Exception as error:  # a damaged file can raise any kind
            if found := re.search(r"Unsupported (?:class|global: GLOBAL) (\S+)", str(error)):
                raise Failure(
                    f"{path} holds a {found[1]}, and reading that can run code. "
                    "If you trust the file, pass --allow-pickle."
                ) from error
            if allow_pickle or reader:
                raise Failure(f"{path} cannot be read. {type(error).__name__}: {error}") from error
            raise Failure(
                f"{path} is damaged, is not from torch.save or safetensors, or holds more than tensors. "
                "In the last case, and if you trust it, pass --allow-pickle."
            ) from error


def load_into(model: torch.nn.Module, path: Path, allow_pickle: bool) -> None:
    """Every key of the model and of the file must find its partner."""
    own = model.state_dict(keep_vars=True)
    state = _without_prefixes(_state_dict(read(path, allow_pickle), path), own)
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        lines = str(error).splitlines()[1:]
        raise _misfit(path, [line.strip() for line in lines[:_KEYS_SHOWN]] or [str(error)]) from error
    # safetensors keeps one name of weights that are tied.
    loaded = {id(own[key]) for key in state if key in own}
    missing = [key for key in missing if id(own.get(key)) not in loaded]
    if missing or unexpected:
        sides = ("Only the model has", missing), ("Only the file has", unexpected)
        raise _misfit(path, [f"{side} {_listed(keys)}." for side, keys in sides if keys])


def _state_dict(saved: Any, path: Path) -> Mapping[str, Any]:
    if isinstance(saved, torch.nn.Module):
        return saved.state_dict()
    if not isinstance(saved, Mapping):
        raise Failure(f"{path} holds a {type(saved).__name__}, not a state dict.")
    for key in _WRAPPERS:
        if isinstance(saved.get(key), (Mapping, torch.nn.Module)):
            return _state_dict(saved[key], path)
    if not all(isinstance(key, str) for key in saved) or not any(map(torch.is_tensor, saved.values())):
        raise Failure(
            f"{path} is no state dict, and has none under {' or '.join(_WRAPPERS[:2])}. It has {_listed(list(saved))}."
        )
    return saved


def _without_prefixes(state: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Such as `module.` from DataParallel and `_orig_mod.` from torch.compile, if that gives the model's names."""
    bare = state
    while not bare.keys() & own.keys():
        parts = [key.partition(".") for key in bare]
        if len({first for first, _, _ in parts}) != 1 or not all(rest for _, _, rest in parts):
            return state
        bare = {rest: value for (_, _, rest), value in zip(parts, bare.values())}
    return bare


def _listed(keys: Sequence[object]) -> str:
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(map(str, keys[:_KEYS_SHOWN])) + more or "no keys"


def _misfit(path: Path, reasons: Sequence[str]) -> Failure:
    advice = "If the model was made with other arguments, give them as in --model-arg num_classes=21."
    return Failure("\n  ".join([f"The weights in {path} do not fit the model.", *reasons]) + f"\n{advice}")
