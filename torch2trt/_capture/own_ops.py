"""Defines ops of our own, which stand for calls that stay one node in the graph."""

from __future__ import annotations

from typing import Any, Callable

import torch

_LIBRARY = torch.library.Library("torch2trt", "DEF")


def define(schema: str, real: Callable[..., Any] | None, meta: Callable[..., Any] | None) -> Any:
    name = _LIBRARY.define(schema)
    for key, kernel in {"CompositeExplicitAutograd": real, "Meta": meta}.items():
        if kernel:
            _LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.torch2trt, name).default
