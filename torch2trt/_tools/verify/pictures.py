"""Pictures of eager's result, the engine's and their difference, as PNGs inside the page."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from html import escape
from typing import Any, Sequence

import numpy as np
import torch

from ..._numerics import Finding

_SIDE = 256  # pixels, at most
_SMALLEST_IMAGE, _MOST_LISTED = 8, 8
_RED, _AMBER, _PALE, _MAGENTA = (214, 39, 40), (255, 176, 0), (240, 240, 240), (255, 0, 255)
_SHADES = np.array([(20, 15, 70), (45, 100, 150), (40, 170, 130), (250, 235, 70)])
_ERRORS, _REDS = np.array([_PALE, (70, 110, 180)]), np.array([(255, 170, 160), _RED, (100, 0, 10)])


def illustrated(label: str, finding: Finding) -> str:
    """As HTML. What is no image gets a list of its values."""
    figures, got, want, wrong = finding.figures, finding.got, finding.want, finding.wrong
    sides = {"eager": want, "engine": got}
    if wrong is None or not want.numel():
        rows = [[side, *map(_text, torch.atleast_1d(x)[:_MOST_LISTED])] for side, x in sides.items()]
        return _table(f"{figures.name} on {label}, from its start", rows)
    is_float = want.is_floating_point()
    a, b = (x.double().numpy() if is_float else x.long().numpy() for x in (want, got))
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(a - b), nan=0.0, posinf=0.0) if is_float else (a != b).astype(float)
    badness = np.where(wrong.numpy(), 2.0, 0.0) + errors / (errors.max() or 1)
    axes = _image_axes(a.shape)
    if axes is None:
        order = np.argsort(-badness, axis=None, kind="stable")[:_MOST_LISTED]
        places = [str([int(n) for n in np.unravel_index(place, a.shape)]) for place in order]
        values = [[side, *map(_text, x.flatten()[order.tolist()])] for side, x in sides.items()]
        return _table(f"{figures.name} on {label}, where it differs most", [["at", *places], *values])
    worst = np.unravel_index(badness.argmax(), a.shape)
    plane = tuple(slice(None) if axis in axes else int(place) for axis, place in enumerate(worst))
    a, b, errors, is_wrong = a[plane], b[plane], errors[plane], wrong.numpy()[plane]
    fitted_errors = _fitted(errors, np.maximum)
    if is_float:
        finite = a[np.isfinite(a)]
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
        shown = [_shaded(x, low, high, _SHADES) for x in (a, b)]
        titles = [f"eager, {low:.3g} to {high:.3g}", "engine", f"difference, up to {errors.max():.2g}; red is wrong"]
        difference = _shaded(fitted_errors, 0.0, figures.tolerance or 0.0, _ERRORS)
    else:
        shown, titles = list(map(_coloured, (a, b))), ["eager", "engine", "difference: red is wrong, amber a near-tie"]
        difference = np.where(fitted_errors[..., None] > 0, _AMBER, _PALE)
    reds = _shaded(fitted_errors, 0.0, errors.max(), _REDS) if errors.any() and is_float else _RED
    difference = np.where(_fitted(is_wrong, np.maximum)[..., None], reds, difference)
    index = ", ".join(":" if isinstance(part, slice) else str(part) for part in plane)
    pictures = (base64.b64encode(_png(pixels)).decode() for pixels in (*map(_fitted, shown), difference))
    images = [f'<img alt="{escape(title)}" src="data:image/png;base64,{png}">' for title, png in zip(titles, pictures)]
    return _table(f"{figures.name}[{index}] on {label}", [titles], images)


def _table(caption: str, texts: Sequence[Sequence[str]], images: Sequence[str] = ()) -> str:
    rows = filter(None, [images, *(list(map(escape, row)) for row in texts)])
    cells = ("".join(f'<td style="text-align:left">{cell}</td>' for cell in row) for row in rows)
    return f"<p>{escape(caption)}</p><table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _text(x: torch.Tensor) -> str:
    values = [f"{value:.6g}" if x.is_floating_point() else str(value) for value in x.flatten()[:4].tolist()]
    return ", ".join(values) + ", ..." * (x.numel() > 4)


def _image_axes(shape: Sequence[int]) -> tuple[int, int] | None:
    """The last two, or the two before a few channels."""
    last = len(shape) - (2 if len(shape) > 2 and shape[-1] <= 4 else 1)
    return (last - 1, last) if last > 0 and min(shape[last - 1 : last + 1]) >= _SMALLEST_IMAGE else None


def _fitted(x: Any, merge: Any = None) -> Any:
    """Scaled by a whole factor. With `merge`, a single wrong pixel survives the shrinking."""
    longest = max(x.shape[:2])
    for axis in (0, 1):
        starts = np.arange(0, x.shape[axis], math.ceil(longest / _SIDE))
        x = merge.reduceat(x, starts, axis) if merge else x.take(starts, axis)
        x = x.repeat(max(_SIDE // longest, 1), axis)
    return x


def _shaded(x: Any, low: float, high: float, colours: Any) -> Any:
    shares = (np.nan_to_num(x, nan=low, posinf=low, neginf=low) - low) / (high - low or 1)
    shaded = np.stack([np.interp(shares, np.linspace(0, 1, len(colours)), channel) for channel in colours.T], -1)
    return np.where(np.isfinite(x)[..., None], shaded, _MAGENTA)


def _coloured(labels: Any) -> Any:
    """0 is dark. The golden ratio keeps other labels' hues apart."""
    hues = (labels % 1009 * 0.618034)[..., None] + np.array([0, 1 / 3, 2 / 3])
    return np.where(labels[..., None] == 0, 40, 150 + 100 * np.cos(2 * np.pi * hues))


def _png(pixels: Any) -> bytes:
    """The package depends on no imaging library, and this form of the format takes a few lines."""
    height, width, _ = pixels.shape
    lines = np.pad(pixels.astype(np.uint8).reshape(height, -1), ((0, 0), (1, 0)))  # each starts with its filter, none
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND"  # a length leaves out the name
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
