"""The keywords of `torch2trt()`."""

from __future__ import annotations

import difflib
import warnings
from typing import Any

import torch


def checked_arguments(known: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    if torch.__version__ < "2.1.0a0":  # pip does not check that on a Jetson
        raise ImportError(f"Converting needs torch 2.1 or later, not {torch.__version__}. On a Jetson, take NVIDIA's.")
    _warn_of_misspellings(extra, list(known))
    return {**extra, **known}


def _warn_of_misspellings(extra: dict[str, Any], known: list[str]) -> None:
    for name in extra:
        guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, n=1, cutoff=0.5))
        warnings.warn(f"torch2trt() has no argument {name}; only custom converters will see it.{guess}", stacklevel=4)
