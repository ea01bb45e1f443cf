"""`torch.fft`, `stft` and `istft`, as transforms along one axis at a time. torch's own would freeze dynamic lengths."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F

from ...._ir.fourier_ops import FFT, FROM_REAL, TO_REAL
from ...._ir.ops import ASSERTED

_LEAST_ENVELOPE = 1e-11  # as torch.istft demands


def along_axes(kind: str, input: torch.Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
    """Only the last of the axes has the halved spectrum. Eager has already accepted the arguments."""
    dims = [dim] if isinstance(dim, int) else range(-len(s or input.shape), 0) if dim is None else dim
    steps = []
    for place, (axis, length) in enumerate(zip(dims, s or [None] * len(dims)), 1):
        own = kind if place == len(dims) else "ifft" if kind.startswith("i") else "fft"
        if length is None or (isinstance(length, int) and length == -1):
            length = 2 * (input.shape[axis] - 1) if own in TO_REAL else input.shape[axis]
        steps.append((own, length, axis, norm or "backward"))
    for step in reversed(steps) if kind in FROM_REAL else steps:
        input = FFT(input, *step)
    return input if steps else input.clone()


def along_one(kind: str, input: torch.Tensor, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
    return along_axes(kind, input, [n], [dim], norm)


def along_two(kind: str, input: torch.Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Any:
    return along_axes(kind, input, s, dim, norm)


def frequencies(is_halved: bool, n: Any, d: float = 1.0, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    turns = torch.arange(n // 2 + 1 if is_halved else n, device=device)
    turns = turns if is_halved else torch.where(2 * turns < n, turns, turns - n)
    return turns.to(dtype or torch.get_default_dtype()) / n / d


def _window(window: torch.Tensor | None, length: Any, n_fft: Any, like: torch.Tensor) -> torch.Tensor:
    """Centred in a frame."""
    window = like.new_ones(length or n_fft, dtype=like.dtype.to_real()) if window is None else window
    lacking = n_fft - window.shape[0]
    return F.pad(window, [lacking // 2, lacking - lacking // 2])


def stft(
    input: torch.Tensor,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    margin = n_fft // 2 if center else (n_fft - (win_length or n_fft)) // 2 if align_to_window else 0
    signal = F.pad(input.unsqueeze(-2), [margin, margin], pad_mode if center else "constant").squeeze(-2)
    frames = signal.unfold(-1, n_fft, hop_length or n_fft // 4) * _window(window, win_length, n_fft, input)
    kind = "fft" if frames.is_complex() or onesided is False else "rfft"
    spectra = along_one(kind, frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return torch.view_as_real(spectra) if return_complex is False else spectra


def istft(
    input: torch.Tensor,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    hop, window = hop_length or n_fft // 4, _window(window, win_length, n_fft, input)
    kind = "ifft" if return_complex else "irfft"
    frames = along_one(kind, input.transpose(-1, -2), n_fft, norm="ortho" if normalized else None) * window
    count, start = frames.shape[-2], n_fft // 2 if center else 0
    total = n_fft + hop * (count - 1)
    wanted = total - 2 * start if length is None else length

    def kept(x: torch.Tensor) -> torch.Tensor:
        """Cut to the result's length, or filled up to it."""
        return F.pad(x[..., start:], [0, wanted - (x.shape[-1] - start)])

    envelope = kept(_overlapped((window * window).expand(count, n_fft), hop))
    envelope = torch.where(torch.arange(wanted, device=input.device) < total - start, envelope, 1)
    is_covered = ASSERTED((envelope.abs() >= _LEAST_ENVELOPE).all(), "The windows of istft leave a gap")
    return kept(_overlapped(frames, hop)) / torch.where(is_covered, envelope, 1)


def _overlapped(frames: torch.Tensor, hop: Any) -> torch.Tensor:
    """Adds up frames that start a hop apart, and ends with zeros. By whole hops, a sample has only a few terms."""
    *batch, count, size = frames.shape
    hops = -(-size // hop)
    pieces = F.pad(frames, [0, hops * hop - size]).reshape(-1, count, hops, hop).transpose(1, 2)
    sums = torch.ops.aten.col2im(pieces.flatten(2), [count + hops - 1, hop], [hops, 1], [1, 1], [0, 0], [1, 1])
    return sums.reshape(*batch, (count + hops - 1) * hop)  # type: ignore[no-any-return]


def _spellings(name: str) -> Sequence[Any]:
    """A saved program calls the op itself."""
    packet = getattr(torch.ops.aten, f"fft_{name}")
    return getattr(torch.fft, name), packet, packet.default


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{
        function: partial(along, kind)
        for kind in ("fft", "ifft", *FROM_REAL, *TO_REAL)
        for suffix, along in {"": along_one, "2": along_two, "n": along_axes}.items()
        for function in _spellings(kind + suffix)
    },
    **dict.fromkeys(_spellings("fftfreq"), partial(frequencies, False)),
    **dict.fromkeys(_spellings("rfftfreq"), partial(frequencies, True)),
    **dict.fromkeys((torch.stft, torch.Tensor.stft), stft),
    **dict.fromkeys((torch.istft, torch.Tensor.istft, torch.ops.aten.istft, torch.ops.aten.istft.default), istft),
}
