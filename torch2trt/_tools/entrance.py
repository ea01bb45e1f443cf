"""Loads the compiler when a conversion begins, so that a program which only runs engines never does."""

from __future__ import annotations

import importlib
from typing import Any, Mapping

import torch

from .._ir.options import Options


def options_for(module: Any, inputs: Any, keywords: Mapping[str, Any]) -> Options:
    if torch.__version__ < "2.1.0a0":  # pip does not check that on a Jetson
        raise ImportError(f"Converting needs torch 2.1 or later, not {torch.__version__}. On a Jetson, take NVIDIA's.")
    from .._driver.keywords import checked_options

    options = checked_options(module, inputs, keywords)
    importlib.import_module("torch2trt.converters")  # which registers them
    return options
