"""A saved program holds ATen's ops where its module called torch's functions. Capture keeps some of those whole."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping, Sequence

import torch
import torch.nn.functional as F

from .fused_attention import UNFUSED

_RESIZES = {
    **{f"upsample_nearest{rank}d": ("nearest", False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": ("nearest-exact", False) for rank in (1, 2, 3)},
    **{f"upsample_{mode}d": (mode[:-1], False) for mode in ("linear1", "bilinear2", "bicubic2", "trilinear3")},
    **{f"_upsample_{mode}2d_aa": (mode, True) for mode in ("bilinear", "bicubic")},
}
_IN_TORCH = (
    "matmul instance_norm rms_norm grid_sampler grid_sampler_2d grid_sampler_3d affine_grid_generator pixel_shuffle "
    "pixel_unshuffle take_along_dim rnn_tanh rnn_relu gru lstm gru_cell lstm_cell _pack_padded_sequence "
    "_pad_packed_sequence"
)
_IN_FUNCTIONAL = "linear one_hot scaled_dot_product_attention"


def call_operator(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = op._schema.name.partition("aten::")[2]
    if "out" in kwargs:
        return op(*args, **kwargs)
    if name in _RESIZES:
        return _resize(op, *_RESIZES[name], *args, **kwargs)
    return _FUNCTIONS.get(name, op)(*args, **kwargs)


def require(holds: Any, message: str) -> None:
    """Of sizes, this is a branch like any other of the model's, which the engine checks on each call."""
    if not holds:
        raise RuntimeError(message)


def _resize(op: Any, mode: str, antialias: bool, x: torch.Tensor, size: Any, *rest: Any) -> Any:
    align_corners, scales = (None, rest) if mode.startswith("nearest") else (rest[0], rest[1:])
    if size is None:
        return F.interpolate(x, None, list(scales[0]), mode, align_corners, antialias=antialias)
    if any(scale is not None for scale in scales):  # F.interpolate cannot say both
        return op(x, size, *rest)
    return F.interpolate(x, list(size), None, mode, align_corners, antialias=antialias)


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    return F.batch_norm(x, mean, variance, weight, bias, *rest[:3])


def _batch_norm_in_eval(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    """Its other results are for training."""
    return F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps), None, None


def _lstm_direction(x: Any, *args: Any) -> Any:
    """Older exports hold oneDNN's op for each direction of each layer. Its last result is for training."""
    weights, states, is_reversed, has_biases = args[:4], args[4:6], args[6], args[11]
    starts = [state.reshape(1, *state.shape[-2:]) for state in states]
    x = x.flip(0) if is_reversed else x
    y, *ends = torch.lstm(x, starts, weights if has_biases else weights[:2], has_biases, 1, 0.0, False, False, False)
    return y.flip(0) if is_reversed else y, *(end.view_as(state) for end, state in zip(ends, states)), None


def _stft(x: Any, n_fft: Any, hop_length: Any = None, win_length: Any = None, window: Any = None, *rest: Any) -> Any:
    """The op's usual overload has no `center`, since torch.stft has padded the signal before."""
    centring = () if any(isinstance(each, str) for each in rest) else (False, "constant")
    return torch.stft(x, n_fft, hop_length, win_length, window, *centring, *rest)


def _within(size: Any, min: int | None = None, max: int | None = None) -> None:
    is_within = (min is None or size >= min) and (max is None or size <= max)
    require(is_within, f"The program needs a size from {min} to {max}.")


def _has_metadata(a: torch.Tensor, size: Any = None, stride: Any = None, dtype: Any = None, **place: Any) -> None:
    require(size is None or list(a.shape) == list(size), f"The program needs the shape {size}.")
    require(dtype in (None, a.dtype), f"The program needs {dtype}, not {a.dtype}.")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _IN_TORCH.split() if hasattr(torch, name)},
    **{name: getattr(F, name) for name in _IN_FUNCTIONAL.split()},
    **{f"{p}adaptive_avg_pool{n}d": getattr(F, f"adaptive_avg_pool{n}d") for n in (1, 2, 3) for p in ("", "_")},
    **{
        f"adaptive_max_pool{n}d": partial(getattr(F, f"adaptive_max_pool{n}d_with_indices"), return_indices=True)
        for n in (1, 2, 3)
    },
    **UNFUSED,
    "stft": _stft,
    "fused_moving_avg_obs_fake_quant": torch.fused_moving_avg_obs_fake_quant,
    "_convolution": lambda *args: torch.convolution(*args[:9]),  # the rest are cuDNN's settings at the time
    "batch_norm": _batch_norm,
    "mkldnn_rnn_layer": _lstm_direction,
    "_native_batch_norm_legit_no_training": _batch_norm_in_eval,
    **dict.fromkeys(("size", "sym_size"), lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim]),
    **dict.fromkeys(("numel", "sym_numel"), lambda x: x.numel()),
    **dict.fromkeys(("stride", "sym_stride"), lambda x, dim=None: list(x.stride()) if dim is None else x.stride(dim)),
    **dict.fromkeys(("storage_offset", "sym_storage_offset"), lambda x: x.storage_offset()),
    **dict.fromkeys(("item", "_local_scalar_dense"), lambda x: x.item()),
    **dict.fromkeys(("sym_constrain_range", "sym_constrain_range_for_size"), _within),
    "_assert_scalar": require,
    "_assert_tensor_metadata": _has_metadata,
}
