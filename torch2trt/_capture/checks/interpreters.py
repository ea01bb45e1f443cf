"""Capture runs a saved program itself. This holds its results to those of torch's own interpreter."""

from __future__ import annotations

import re
from typing import Any, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.errors import Location, Problem
from ..._base.trees import leaves
from ..._ir.schemas import acceptable
from ..patching import patched
from ..rehearsal.runs import Rehearsal, Run
from ..saved_programs import left_to_torch
from ..saved_programs.fused_attention import UNFUSED
from ..tf32 import eager_allows_convolutions
from .replay import agree

# Capture calls functions for these that may choose other kernels.
_REPLACED = (*UNFUSED, "_native_batch_norm_legit_no_training", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
_RACING = re.compile(r"_?(scatter|index_(put|copy|add)|put|max_unpool).*")


def difference_from_torchs_interpreter(rehearsal: Rehearsal, runs: Sequence[Run]) -> Problem | None:
    for run in runs if rehearsal.programs.were_called else ():
        own, kernels = Run(run.label, run.inputs, run.lengths, is_sample=run.is_sample), _Kernels()
        with patched([(rehearsal.sandbox, "around", left_to_torch)]), kernels:
            rehearsal.perform(own)
        if kernels.may_round_otherwise:
            return None
        are_alike = (agree(got, want, want.is_cuda) for got, want in zip(run.results, own.results))
        if own.structure != run.structure or not all(are_alike):
            what = f"Capture's reading of this saved program differs from PyTorch's on {run.label}."
            return Problem(what, Location(), "Convert the original nn.Module.")
    return None


class _Kernels(TorchDispatchMode):
    """Half precision and TF32 magnify a difference in the last bit, until no tolerance tells it from a misreading."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.may_round_otherwise = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = op.overloadpacket.__name__, leaves(torch.Tensor, args)
        if any(x.is_cuda for x in tensors):
            has_own_settings = name == "_convolution" and tuple(args[9:]) != _cudnn_settings()
            self.may_round_otherwise |= name in _REPLACED or has_own_settings or bool(_RACING.fullmatch(name))
        elif name in _REPLACED:
            self.may_round_otherwise |= tensors[0].element_size() == 2
        return op(*acceptable(op, args), **(kwargs or {}))


def _cudnn_settings() -> tuple[bool, ...]:
    """In the order in which a trace recorded those of its own time."""
    cudnn = torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return cudnn.benchmark, is_deterministic, cudnn.enabled, eager_allows_convolutions()
