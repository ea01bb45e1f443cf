"""What is traced in the place of those of torch's functions that stay one node, or that torch cannot trace."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F

from ...._base.trees import leaves, map_leaves
from ...._ir.ops import (
    ADAPTIVE_AVG_POOL,
    ADAPTIVE_MAX_POOL,
    AFFINE_GRID,
    GRID_SAMPLE,
    INTERPOLATE,
    ONE_HOT,
    PIXEL_SHUFFLE,
    PIXEL_UNSHUFFLE,
)
from ...._ir.schemas import SYMBOLIC
from ..symbols import Symbols
from . import attention, bags, fourier, norms, observers, pools
from .indexing import get_item, set_item, take_along_dim
from .recurrent import Sequences

_interpolate, _one_hot, _linspace = F.interpolate, F.one_hot, torch.linspace
_grid_sample, _affine_grid = F.grid_sample, F.affine_grid
_ON_NUMBERS = torch.sym_int, torch.sym_float, torch.sym_min, torch.sym_max, torch.sym_not
_ADAPTIVE_POOLS = {
    1: (F.adaptive_avg_pool1d, F.adaptive_max_pool1d, F.adaptive_max_pool1d_with_indices),
    2: (F.adaptive_avg_pool2d, F.adaptive_max_pool2d, F.adaptive_max_pool2d_with_indices),
    3: (F.adaptive_avg_pool3d, F.adaptive_max_pool3d, F.adaptive_max_pool3d_with_indices),
}


def _per_axis(value: Any, count: int) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value] * count


def _lengths(sizes: Sequence[Any]) -> list[Any]:
    return [length if isinstance(length, torch.SymInt) else int(length) for length in sizes]


def interpolate(
    symbols: Symbols,
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Eager has already accepted these arguments, so they need no checks here."""
    lengths = input.shape[2:]
    factors = None
    if size is None:
        given = _per_axis(scale_factor, len(lengths))
        factors = [torch.sym_float(factor) if isinstance(factor, SYMBOLIC) else float(factor) for factor in given]
        size = [symbols.scaled(length, factor) for length, factor in zip(lengths, factors)]
    size = _lengths(_per_axis(size, len(lengths)))
    return INTERPOLATE(input, size, factors, bool(recompute_scale_factor), mode, bool(align_corners), antialias)


def adaptive_pool(op: Any, rank: int, input: torch.Tensor, output_size: Any, return_indices: bool = False) -> Any:
    wanted = zip(_per_axis(output_size, rank), input.shape[-rank:])
    return op(input, _lengths([length if size is None else size for size, length in wanted]))


def adaptive_max_pool(rank: int, *args: Any, **kwargs: Any) -> Any:
    return adaptive_pool(ADAPTIVE_MAX_POOL, rank, *args, **kwargs)[0]


def grid_sample(
    input: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    return GRID_SAMPLE(input, grid, mode, padding_mode, bool(align_corners))


def grid_sampler(
    input: torch.Tensor, grid: torch.Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Any:
    mode = ("bilinear", "nearest", "bicubic")[interpolation_mode]
    return grid_sample(input, grid, mode, ("zeros", "border", "reflection")[padding_mode], align_corners)


def affine_grid(theta: torch.Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    return AFFINE_GRID(theta, _lengths(size), bool(align_corners))


def one_hot(input: torch.Tensor, num_classes: Any = -1) -> Any:
    if isinstance(num_classes, int) and num_classes < 0:
        num_classes = int(input.max()) + 1  # unless the labels are constant, this stops the capture and says why
    return ONE_HOT(input, num_classes)


def tensor(make: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """`make` would freeze each dynamic size in the data."""
    numbers: Any = (torch.SymInt, torch.SymFloat)
    if not leaves(numbers, data):
        return make(data, *args, **kwargs)
    like = make(map_leaves(numbers, lambda number: number.node.pytype(0), data), *args, **kwargs)
    place: Any = {"dtype": like.dtype, "device": like.device}

    def filled(item: Any) -> torch.Tensor:
        if isinstance(item, (list, tuple)):
            return torch.stack(list(map(filled, item)))
        return (
            torch.full((), item, **place) if isinstance(item, numbers) else torch.as_tensor(item, **place).reshape(())
        )

    return filled(data)


def new_tensor(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return tensor(x.new_tensor, *args, **kwargs)


def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    """torch would freeze a dynamic number of steps. Like its kernel, this counts from the nearer end."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    others: Any = (torch.Tensor, complex)
    is_plain = not isinstance(steps, torch.SymInt)
    if is_plain or leaves(others, (start, end, options)) or not dtype.is_floating_point:
        return _linspace(start, end, steps, **options)
    place: Any = {"dtype": torch.promote_types(dtype, torch.float32), "device": options.get("device")}
    first, last, count = (torch.full((), number, **place) for number in (start, end, steps))
    behind = torch.arange(steps, **place)
    ahead, step = count - 1 - behind, (last - first) / (count - 1).clamp(min=1)
    return torch.where((behind < ahead) | (behind == 0), first + step * behind, last - step * ahead).to(dtype)


def on_numbers(symbols: Symbols, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In some versions these branch: sym_int takes the floor if its argument is positive at the traced lengths."""
    with symbols.as_the_models():
        return function(*args, **kwargs)


def replacements(symbols: Symbols) -> dict[Any, Callable[..., Any]]:
    """What to trace in the place of each of torch's functions."""
    table: dict[Any, Callable[..., Any]] = {
        _interpolate: partial(interpolate, symbols),
        **{function: partial(on_numbers, symbols, function) for function in _ON_NUMBERS},
        **norms.REPLACEMENTS,
        attention.scaled_dot_product_attention: attention.attention,
        attention.multi_head_attention_forward: attention.multi_head_attention,
        bags.embedding_bag: bags.traced_bags,
        observers.fused: observers.traced,
        _grid_sample: grid_sample,
        **dict.fromkeys((torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d), grid_sampler),
        **dict.fromkeys((_affine_grid, torch.affine_grid_generator), affine_grid),
        _one_hot: one_hot,
        **{make: partial(tensor, make) for make in (torch.tensor, torch.as_tensor)},
        torch.Tensor.new_tensor: new_tensor,
        torch._shape_as_tensor: lambda x: tensor(torch.tensor, list(x.shape), dtype=torch.int64, device="cpu"),
        **dict.fromkeys((torch.take_along_dim, torch.Tensor.take_along_dim), take_along_dim),
        torch.pixel_shuffle: lambda input, upscale_factor: PIXEL_SHUFFLE(input, upscale_factor),
        torch.pixel_unshuffle: lambda input, downscale_factor: PIXEL_UNSHUFFLE(input, downscale_factor),
    }
    if symbols.follows_slices:  # or the graph must be version 1.0.0's, which left these to torch
        table.update({**fourier.REPLACEMENTS, **pools.replacements(symbols), _linspace: linspace})
        table.update({torch.Tensor.__setitem__: set_item, **Sequences(symbols).replacements(get_item)})
    for rank, (average, maximum, with_indices) in _ADAPTIVE_POOLS.items():
        table[average] = partial(adaptive_pool, ADAPTIVE_AVG_POOL, rank)
        table[maximum] = partial(adaptive_max_pool, rank)
        table[with_indices] = partial(adaptive_pool, ADAPTIVE_MAX_POOL, rank)
    return table
