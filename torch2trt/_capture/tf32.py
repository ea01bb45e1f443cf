"""Reads whether torch now lets a float32 product round its operands to TF32."""

from __future__ import annotations

from typing import Any

import torch

from .._ir.recurrent import RECURRENT


def eager_allows_matrix_products() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _has_named_precisions() else matmul.allow_tf32)


def eager_allows_convolutions() -> bool:
    return _cudnn_allows("conv")


def eager_allows(op: Any) -> bool:
    if op is RECURRENT:
        return _cudnn_allows("rnn")
    return eager_allows_convolutions() if op is torch.ops.aten.convolution.default else eager_allows_matrix_products()


def _cudnn_allows(family: str) -> bool:
    cudnn: Any = torch.backends.cudnn
    if not cudnn.enabled:  # torch then uses matrix products
        return eager_allows_matrix_products()
    return bool(getattr(cudnn, family).fp32_precision == "tf32" if _has_named_precisions() else cudnn.allow_tf32)


def _has_named_precisions() -> bool:
    """From torch 2.9. `allow_tf32` raises once one of them has been set."""
    return hasattr(torch.backends.cudnn, "conv")
