"""The inputs that a command gives to a model."""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Sequence

import torch

from .._base.capacity import OverCapacity, is_out_of_memory
from .._base.errors import tensor_text
from .._build.interface import Placed
from .._driver.arguments import check_input_count, input_names, read_samples
from .._driver.shapes import check_size, describe_inputs
from .._ir.options import Options
from .._ir.ports import Input
from .._ir.signature import Signature
from .._ir.structure import Structure
from ..dataset import Dataset
from . import data, machine
from .outcome import Exit, Failure, failing_on

_OF_SHAPES = ("min_shapes", "opt_shapes", "max_shapes", "max_batch_size", "shape_profiles")


def random(ports: Sequence[Input]) -> list[torch.Tensor]:
    """Of the usual shapes. Integers may be indices or masks, for which 0 and 1 are the safest values."""
    generator = torch.Generator().manual_seed(0)

    def draw(port: Input) -> torch.Tensor:
        if port.dtype.is_complex:
            return torch.randn(port.opt_shape, generator=generator, dtype=port.dtype)
        if port.dtype.is_floating_point:
            return torch.randn(port.opt_shape, generator=generator)
        return torch.randint(256 if port.dtype == torch.uint8 else 2, port.opt_shape, generator=generator)

    try:
        check_input_count(len(ports))
        for port in ports:
            check_size(port.name or "an input", port.max_shape)
        return [draw(port).to(machine.device(), port.dtype) for port in ports]
    except OverCapacity as error:
        raise Failure(str(error)) from error
    except RuntimeError as error:
        shown = ", ".join(map(str, ports))
        if is_out_of_memory(error):
            raise Failure(f"There is not enough memory for inputs of {shown}.", Exit.UNAVAILABLE) from error
        raise Failure(f"Inputs of {shown} cannot be made: {error}") from error


def for_conversion(options: argparse.Namespace) -> dict[str, Any]:
    """`inputs` and the shape ranges, as arguments of `torch2trt()`."""
    data.check_scaling_is_used(options)
    if not (profiles := getattr(options, "profile", None)):
        return _in_one_range(
            options, [_up_to(port, getattr(options, "max_batch_size", None)) for port in options.shape]
        )
    if options.shape or options.max_batch_size:
        raise Failure("--profile gives all the shapes, so leave --shape and --max-batch-size out.")
    inputs = _in_one_range(options, profiles[0])["inputs"]
    structure, tensors = read_samples(inputs)

    def ranges(ports: Sequence[Input]) -> dict[str, Any]:
        if [(port.name, port.dtype) for port in ports] != [(port.name, port.dtype) for port in profiles[0]]:
            raise Failure("Each --profile must give the same inputs in the same order, with the same dtypes.")
        names = input_names(None, structure, len(tensors))
        return _ranges(structure, _in_order(ports, names, "The inputs") if ports[0].name else ports)

    return {"inputs": inputs, "shape_profiles": list(map(ranges, profiles))}


def _in_one_range(options: argparse.Namespace, ports: Sequence[Input]) -> dict[str, Any]:
    if options.inputs:
        structure, tensors = data.read(first := data.files_in(options.inputs)[0], options, ports)
        if not ports:
            return {"inputs": structure.unflatten(_batched(tensors, [], first))}
        _check_count(ports, len(tensors), f"{first} holds")
        if len(ports) == 1 and ports[0].name and structure.tree == ["list", [["tensor", 0]]]:
            structure = Structure.from_schema({ports[0].name: 0})
        if any(port.name for port in ports):
            ports = _in_order(ports, input_names(None, structure, len(tensors)), f"The tensors in {first}")
        fitted = _batched(list(map(_first_rows, tensors, ports)), ports, first)
        for held, x, port in zip(tensors, fitted, ports):
            # A shape that names no dtype has float32, and takes the file's.
            if port.dtype not in (torch.float32, x.dtype) or not _is_sample_for(x, port, options):
                raise Failure(f"{first} holds {tensor_text(held.dtype, held.shape)}, and the shape given is {port}.")
        return with_ranges(structure, fitted, ports)
    if not ports:
        raise Failure("Give the shape of each input, as in --shape 1x3x224x224, or a file of them with --inputs.")
    names = [port.name for port in ports]
    if any(names) and (not all(names) or len(set(names)) < len(names)):
        raise Failure("Give each --shape a keyword of its own, as in --shape mask=1x128, or give none of them one.")
    places = range(len(ports))
    schema = dict(zip(names, places)) if any(names) else list(places)
    return with_ranges(Structure.from_schema(schema), random(ports), ports)


def _is_sample_for(x: torch.Tensor, port: Input, options: argparse.Namespace) -> bool:
    """Among several profiles, it may be any one's, and the conversion looks for that."""
    return port.accepts(x.shape) or len(getattr(options, "profile", None) or ()) > 1


def _up_to(port: Input, batch: int | None) -> Input:
    if not (batch and port.max_shape) or 0 in port.dynamic_axes:
        return port
    return replace(port, min_shape=(1, *port.min_shape[1:]), max_shape=(batch, *port.max_shape[1:]))


def _first_rows(x: torch.Tensor, port: Input) -> torch.Tensor:
    """A stack of many inputs gives a sample of the usual batch."""
    return x[: port.opt_shape[0]].clone() if x.ndim == len(port.max_shape) > 1 and len(x) > port.max_shape[0] else x


def with_ranges(structure: Structure, tensors: Sequence[torch.Tensor], ports: Sequence[Input]) -> dict[str, Any]:
    return {"inputs": structure.unflatten(tensors), **_ranges(structure, ports)}


def as_recorded(signature: Signature, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """`inputs`, and the names and shapes that a saved engine has for them."""
    structure, ports = structure_of(signature), signature.inputs
    inputs = structure.unflatten(tensors)
    # What was given by keyword may now go by position, which numbers the tensors otherwise.
    names = read_samples(inputs)[0].flatten(structure.unflatten([port.name for port in ports]), "names", False)
    arguments = {"inputs": inputs, "input_names": Placed(names)}
    if signature.profile_count == 1:
        return {**arguments, **_ranges(structure, ports)}
    profiles = [[port.in_profile(number) for port in ports] for number in range(signature.profile_count)]
    return {**arguments, "shape_profiles": [_ranges(structure, each) for each in profiles]}


def _ranges(structure: Structure, ports: Sequence[Input]) -> dict[str, Any]:
    return {
        f"{bound}s": structure.unflatten([getattr(port, bound) for port in ports])
        for bound in ("min_shape", "opt_shape", "max_shape")
    }


def ports_of(arguments: dict[str, Any]) -> list[Input]:
    """What the engine will take, from the arguments of `torch2trt()`."""
    structure, tensors = read_samples(arguments["inputs"])
    given = Options(**{name: arguments[name] for name in _OF_SHAPES if name in arguments})
    with failing_on(TypeError, ValueError):
        return describe_inputs(structure, tensors, input_names(None, structure, len(tensors)), given, None)


def structure_of(signature: Signature) -> Structure:
    """Of the arguments as the model takes them: by name, if any of them must be."""
    if not signature.keyword_only:
        return signature.input_structure
    return Structure(["dict", signature.input_structure.tree[1], signature.parameters])


def asked_for(options: argparse.Namespace, signature: Signature, file: Path | None = None) -> Any:
    """A call's arguments from --shape, or from a file of --inputs: by default its first. None if neither is given."""
    if file is None:
        data.check_scaling_is_used(options)
    if options.inputs and options.shape:
        raise Failure("Give --inputs or --shape, not both.")
    if options.inputs:
        file, ports = file or data.files_in(options.inputs)[0], [port.in_profile(0) for port in signature.inputs]
        structure, tensors = data.read(file, options, ports)
        return structure.unflatten(_batched(tensors, ports, file))
    if options.shape:
        return structure_of(signature).unflatten(random(_reshaped(signature.inputs, options.shape)))
    return None


def for_engine(options: argparse.Namespace, signature: Signature, file: Path | None = None) -> Any:
    """The same, which the engine must accept as they are."""
    if (inputs := asked_for(options, signature, file)) is not None:
        with failing_on(TypeError, ValueError, prefix=f"{file}: " if file else ""):
            signature.check_shapes([x.shape for x in signature.tensors_of(inputs)])
    return inputs


def for_refit(options: argparse.Namespace, signature: Signature) -> Any:
    """As for a conversion: the first rows of a stack, and by default random values."""
    if (inputs := asked_for(options, signature)) is None:
        return structure_of(signature).unflatten(random(signature.inputs))
    with failing_on(TypeError, ValueError):
        return structure_of(signature).unflatten([*map(_first_rows, signature.tensors_of(inputs), signature.inputs)])


class Folder(Dataset):
    """A call for each file in the folder of --inputs."""

    def __init__(self, options: argparse.Namespace, signature: Signature) -> None:
        self._read, self._files = partial(for_engine, options, signature), data.files_in(options.inputs)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Any:
        return self._read(self._files[index])


def _reshaped(ports: Sequence[Input], given: Sequence[Input]) -> list[Input]:
    """The dtypes stay the engine's."""
    _check_count(given, len(ports), "the engine takes")
    if any(port.dynamic_axes for port in given):
        raise Failure("Only convert takes a range. Give one shape for each input.")
    if any(port.name for port in given):
        given = _in_order(given, [port.name for port in ports], "The engine's inputs")
    return [replace(other, dtype=port.dtype) for port, other in zip(ports, given)]


def _in_order(given: Sequence[Input], names: Sequence[str], subject: str) -> list[Input]:
    named = {port.name: port for port in given}
    if named.keys() != set(names):
        raise Failure(f"{subject} are named {', '.join(names)}.")
    return [named[name] for name in names]


def _check_count(given: Sequence[Input], count: int, subject: str) -> None:
    if len(given) != count:
        raise Failure(f"--shape gives {len(given)} shape(s), but {subject} {count} tensor(s).")


def _batched(tensors: Sequence[torch.Tensor], ports: Sequence[Input], file: Path) -> list[torch.Tensor]:
    """On the device. One row is repeated to make the least batch."""
    if not ports and data.is_image(file):
        tensors = [x[None] for x in tensors]

    def batch(x: torch.Tensor, port: Input) -> torch.Tensor:
        return x.expand(port.min_shape[0], *x.shape).contiguous() if x.ndim == len(port.min_shape) - 1 else x

    return [x.to(machine.device()) for x in (map(batch, tensors, ports) if len(ports) == len(tensors) else tensors)]
