"""Makes eager compute in full float32, op by op. torch's own switches for TF32 are global, so all threads see them."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.trees import leaves, map_leaves
from .._capture.patching import ONE_THREAD
from .._capture.tf32 import eager_allows_convolutions
from .._ir.schemas import acceptable, name_of

aten = torch.ops.aten
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_MATRIX_PRODUCTS = re.compile(r"\w*mm|(add)?mv|convolution|conv_tbc|deform_conv2d|cudnn_rnn|trilinear|euclidean_dist")


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Holds for this thread alone, around a model or `run_graph`. Modes entered later see the ops as written."""
    with ONE_THREAD, torch.inference_mode(False), torch.no_grad(), _Unfused(), _WithoutTF32():  # type: ignore[no-untyped-call]
        yield


def _rounds_products() -> bool:
    """Whether torch's settings let a float32 matrix product use fewer bits."""
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # torch will not answer once it has been set through both of its APIs
        return True


class _Unfused(TorchFunctionMode):
    """Lets dispatch modes see into our own ops. Under any such mode, torch's transformer layers run op by op too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "namespace", None) == "torch2trt":
            return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class _WithoutTF32(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs, name = acceptable(op, args), kwargs or {}, name_of(op)
        if not _MATRIX_PRODUCTS.fullmatch(name):
            return op(*args, **kwargs)
        function = _convolve if op is aten.convolution.default and args[0].is_cuda else op
        may_round = _rounds_products() or (name == "cudnn_rnn" and eager_allows_convolutions())
        if not may_round or leaves(torch.Tensor, args)[0].dtype not in _WIDER:
            return function(*args, **kwargs)
        wide_args, wide_kwargs = _cast(_WIDER, (args, kwargs))
        result = function(*wide_args, **wide_kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0]).resize_(result.shape).copy_(result)
        return _cast({wide: own for own, wide in _WIDER.items()}, result)


def _convolve(x: torch.Tensor, *others: Any) -> Any:
    """Some of cuDNN's kernels spread NaN and infinities over a whole tile."""
    cudnn = torch.backends.cudnn
    uses_cudnn = cudnn.enabled and bool(x.isfinite().all())
    return aten._convolution.default(x, *others, False, cudnn.deterministic, uses_cudnn, False)


def _cast(targets: dict[torch.dtype, torch.dtype], tree: Any) -> Any:
    return map_leaves(torch.Tensor, lambda x: x.to(targets[x.dtype]) if x.dtype in targets else x, tree)
