"""A model of the transformers library, from a folder or by name. Code that comes with a model is never run."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._base.capacity import is_out_of_memory
from . import machine
from .outcome import Failure
from .weight_sets import listed

PREFIX = "hf:"


def read(name: str, arguments: dict[str, Any], downloads: bool) -> torch.nn.Module:
    """As the class that saved it, so that it keeps its head."""
    transformers = machine.imported("transformers", f"Reading {name}")
    source = {"local_files_only": not downloads, "trust_remote_code": False}
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        # A cache of keys and values is no tensor, and an engine cannot return it.
        settings = {**({"use_cache": False} if hasattr(config, "use_cache") else {}), **arguments}
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        model, found = kind.from_pretrained(name, output_loading_info=True, **source, **settings)
    except Exception as error:  # the library raises many kinds
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        is_absent = isinstance(error, OSError) and "cache" in reason and not downloads
        raise Failure(
            f"{name} is no file or folder, and is not in Hugging Face's cache. To download it, pass --pretrained."
            if is_absent
            else f"transformers cannot load {name}: {reason}"
        ) from error
    if missing := sorted(found["missing_keys"]):
        raise Failure(f"{name} lacks weights of its {type(model).__name__}, which would be random: {listed(missing)}.")
    if kind is transformers.AutoModel and (unused := sorted(found["unexpected_keys"])):
        raise Failure(
            f"{name} names no class of transformers, and a {type(model).__name__} would leave out {listed(unused)}. "
            "Give file.py:name of a function that loads it, or timm/name for a model of timm."
        )
    widened: torch.nn.Module = model if arguments.keys() & {"dtype", "torch_dtype"} else model.float()
    return widened
