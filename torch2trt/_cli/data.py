"""Real inputs as people have them: files of NumPy or torch, images, and folders of those."""

from __future__ import annotations

import argparse
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from .._base.capacity import is_out_of_memory
from .._base.errors import tensor_text, warn_caller
from .._driver.arguments import read_samples
from .._ir.pixels import Scaling
from .._ir.ports import Input
from .._ir.structure import Keys, Structure
from . import machine, weights
from .outcome import Failure, failing_on

_IMAGES: tuple[str, ...] = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_IMAGES += (".jfif", ".jpe", ".avif", ".heic")  # if Pillow cannot read one, that is said
_ARRAYS = (".npy", ".npz")
_SUFFIXES = (*_IMAGES, *_ARRAYS, ".pt", ".pth", ".safetensors")
_STATE_IT = (
    "Say how the model takes pixels: --scale 1/255, with --mean and --std if it has them, or --scale 1 for 0 to 255."
)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGES


def scaling_of(options: argparse.Namespace, user: str) -> dict[str, Any]:
    """No scaling is assumed, since a wrong one gives a wrong calibration with no error."""
    if options.scale is None:
        raise Failure(f"{user} needs its scaling. {_STATE_IT}")
    lists = {name: [x for word in words for x in word] for name in ("mean", "std") if (words := getattr(options, name))}
    mean, std = lists.get("mean", [0.0]), lists.get("std", [1.0])
    if not np.isfinite([options.scale, *mean, *std]).all() or min([options.scale, *std]) <= 0:
        raise Failure("--scale and --std must be above 0, and they and --mean must be finite.")
    if options.scale > 1 or max(mean, default=0) > 255 * options.scale:
        warn_caller(
            f"Pixels are multiplied by --scale, and so reach {255 * options.scale:g} before --mean is taken off. "
            "For 0 to 1, give --scale 1/255. For a mean in grey levels, give --scale 1."
        )
    return {"scale": options.scale, **lists, "bgr": bool(options.bgr)}


def check_scaling_is_used(options: argparse.Namespace) -> None:
    given = [name for name in ("scale", "mean", "std", "bgr") if getattr(options, name) is not None]
    paths = filter(None, [options.inputs, getattr(options, "calibration", None)])
    has_images = any(is_image(file) for path in paths for file in files_in(path))
    if given and not (has_images or getattr(options, "deepstream", False)):
        raise Failure(f"--{given[0]} is for images, and no file is named as one. Arrays are taken as they are.")


def files_in(path: Path) -> list[Path]:
    """With those of its subfolders, in the order that people number them. Labels and hidden files are passed over."""
    if not path.is_dir():
        return [path]
    found = [file for file in _shown_in(path, set()) if file.suffix.lower() in _SUFFIXES]
    if not found:
        raise Failure(f"{path} has no images, and no .npy, .npz or .pt files.")
    if len({is_image(file) for file in found}) > 1:
        raise Failure(f"{path} has both images and arrays. Give a folder that has only the model's inputs.")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _shown_in(folder: Path, entered: set[str]) -> Iterator[Path]:
    """A subset of a data set is often links to its folders. Each is entered once."""
    entered.add(os.path.realpath(folder))
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if not entry.is_dir():
            yield entry
        elif os.path.realpath(entry) not in entered:
            yield from _shown_in(entry, entered)


def read(path: Path, options: argparse.Namespace, ports: Sequence[Input]) -> tuple[Structure, list[torch.Tensor]]:
    """One file's arguments, on the CPU. An image is made to fit the one port, if that is known."""
    with open(path, "rb") as file:
        is_numpys = file.read(6) == b"\x93NUMPY" or path.suffix.lower() in _ARRAYS
    if is_image(path):
        saved = _image(path, options, ports)
    else:
        others = ", nor named as an image. Save numbers with np.save"
        saved = _arrays(path, ports) if is_numpys else weights.read(path, options.allow_pickle, others)
    with failing_on(TypeError, ValueError, prefix=f"{path} must hold a tensor, or a list or dict of arguments. "):
        structure, tensors = read_samples([saved] if isinstance(saved, torch.Tensor) else saved)
    return structure, [x.detach() for x in tensors]


def _arrays(path: Path, ports: Sequence[Input]) -> Any:
    """`np.savez` numbers the arrays that it is given by position. A lone array's name is seldom the model's keyword."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            named = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # a damaged file can raise any kind
        if is_out_of_memory(error):
            raise
        is_archive = isinstance(error, zipfile.BadZipFile)
        reason = "it is not from NumPy, or holds objects" if "pickle" in str(error) and not is_archive else error
        raise Failure(f"{path} cannot be read as arrays of numbers: {reason}.") from error
    takes_float64 = any(port.dtype == torch.float64 for port in ports)
    tensors = {name: _tensor(np.asarray(array), path, takes_float64) for name, array in named.items()}
    numbered = [f"arr_{number}" for number in range(len(tensors))]
    if len(tensors) == 1:
        return list(tensors.values())
    return [tensors[name] for name in numbered] if tensors.keys() == set(numbered) else tensors


def _tensor(array: Any, path: Path, takes_float64: bool) -> torch.Tensor:
    dtype = array.dtype.newbyteorder("=")
    if dtype == np.float64 and not takes_float64:
        warn_caller("Arrays of float64, which is NumPy's default, are read as float32 unless --shape says :float64.")
        dtype = np.dtype(np.float32)
    try:
        return torch.from_numpy(array.astype(dtype, order="C"))
    except TypeError as error:
        raise Failure(f"{path} holds an array of {array.dtype}, which is no dtype of torch's.") from error


def _image(path: Path, options: argparse.Namespace, ports: Sequence[Input]) -> torch.Tensor:
    """With no batch axis."""
    with failing_on(TypeError, ValueError):
        scaling = Scaling.of(scaling_of(options, f"The image {path}"))
    shape, dtype = (ports[0].opt_shape[-3:], ports[0].dtype) if ports else ((3, 0, 0), torch.float32)
    if len(ports) > 1 or len(shape) < 3 or not {shape[0], shape[2]} & {1, 3}:
        shown = ", ".join(map(str, ports))
        raise Failure(f"{path} is an image, for a model whose one input has 1 or 3 channels. This one takes {shown}.")
    is_planar = shape[0] in (1, 3)
    channels, height, width = shape if is_planar else (shape[2], *shape[:2])
    pixels = _pixels(path, "RGB" if channels == 3 else "L", (width, height) if ports else None)
    with failing_on(ValueError):
        values = torch.from_numpy(np.array(scaling.applied(pixels.reshape(*pixels.shape[:2], channels))))
    if not (dtype.is_floating_point or torch.equal(values.to(dtype).double(), values)):
        raise Failure(f"{ports[0]} cannot hold the scaled pixels of {path}. For 0 to 255, give --scale 1 alone.")
    return (values.permute(2, 0, 1) if is_planar else values).to(dtype).contiguous()


def _pixels(path: Path, mode: str, size: tuple[int, int] | None) -> Any:
    images, turning = (machine.imported(f"PIL.{name}", f"Reading {path}", "pillow") for name in ("Image", "ImageOps"))
    try:
        with images.open(path) as image:
            if image.mode.startswith(("I", "F")):  # which convert() would clip
                raise ValueError("it has more than 8 bits a pixel. Save its values as .npy")
            upright = turning.exif_transpose(image).convert(mode)
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise Failure(f"{path} cannot be read as an image: {error}.") from error
    return np.asarray(upright.resize(size, images.BILINEAR) if size else upright)


@dataclass
class Calibration:
    """Items for `int8_calib_dataset`. A file may hold one, or a stack of them. Only one file is in memory."""

    path: Path
    options: argparse.Namespace
    ports: Sequence[Input]
    keys: Keys

    def __post_init__(self) -> None:
        """Reads each file once, so that a bad one is found before the model is."""
        self._file: Path | None = None
        self._items: list[list[torch.Tensor]] = []
        self._places = [(file, place) for file in files_in(self.path) for place in range(len(self._items_in(file)))]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> list[torch.Tensor]:
        file, place = self._places[number]
        return self._items_in(file)[place]

    def _items_in(self, file: Path) -> list[list[torch.Tensor]]:
        if file != self._file:
            structure, tensors = read(file, self.options, self.ports)
            is_list_of_items = len(self.ports) == 1 and structure.tree[0] != "dict"
            calls = [[x] for x in tensors] if is_list_of_items else [self._in_order(structure, tensors, file)]
            self._file, self._items = file, [item for call in calls for item in self._unstacked(call, file)]
        return self._items

    def _in_order(self, structure: Structure, tensors: list[torch.Tensor], file: Path) -> list[torch.Tensor]:
        """That of the ports. Inputs often have one shape, so nothing later would notice two that changed places."""
        found = structure.keys()
        if len(tensors) == 1 or len(tensors) != len(self.keys) or found == self.keys:
            return tensors
        if not any(found.values()):
            places = list(self.keys)
            return [tensors[places.index(number)] for number in range(len(tensors))]
        held, wanted = (", ".join(".".join(key) or "no name" for key in side.values()) for side in (found, self.keys))
        if any(self.keys.values()):
            raise Failure(f"The tensors in {file} are named {held}, and the model's inputs {wanted}.")
        raise Failure(
            f"The tensors in {file} are named {held}, and the model's inputs have no names to match. "
            "Give each its keyword, as in --shape mask=1x128, or save them in order, as np.savez(file, a, b) does."
        )

    def _unstacked(self, tensors: list[torch.Tensor], file: Path) -> list[list[torch.Tensor]]:
        if self._fits(tensors):
            return [tensors]
        if len({x.shape[:1] for x in tensors}) == 1 and tensors[0].ndim and len(tensors[0]):
            rows = list(map(list, zip(*tensors)))
            if self._fits(rows[0]):
                return rows
        shown = ", ".join(tensor_text(x.dtype, x.shape) for x in tensors)
        raise Failure(f"{file} holds {shown}, and the model takes {', '.join(map(str, self.ports))}.")

    def _fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        """As a call does, or one row of it."""
        return len(tensors) == len(self.ports) and all(
            x.is_floating_point() == port.dtype.is_floating_point
            and (port.accepts(x.shape) or port.accepts((*port.min_shape[:1], *x.shape)))
            for port, x in zip(self.ports, tensors)
        )
