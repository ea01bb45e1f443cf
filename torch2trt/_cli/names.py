"""The command's names follow the order that its user sees. Nobody types a dict's keys sorted."""

from __future__ import annotations

import argparse
from typing import Any

from .._base.errors import warn_caller
from .._build.interface import Unsorted, off_their_keys, placed
from .._driver.arguments import read_samples
from .._ir.structure import Keys
from ..trt_module import TRTModule, engine_of


def keys_of_inputs(options: argparse.Namespace, inputs: Any) -> Keys:
    """In the order of the shapes, or with none in the file's."""
    keys = read_samples(inputs)[0].keys()
    typed: list[Any] = [(port.name,) for port in (options.profile[0] if options.profile else options.shape)]
    if set(typed) == set(keys.values()):
        return dict(sorted(keys.items(), key=lambda pair: typed.index(pair[1])))
    return dict(sorted(keys.items())) if typed else keys


def as_arguments(options: argparse.Namespace, keys: Keys) -> dict[str, Any]:
    inputs, outputs = (given and Unsorted(given) for given in (options.input_names, options.output_names))
    return {"input_names": placed(inputs, keys), "output_names": outputs}


def tell_which_got_which(options: argparse.Namespace, module: TRTModule, inputs: Any) -> None:
    """Where several names went by their order alone."""
    signature = engine_of(module).signature
    assert signature
    sides: dict[str, Any] = {
        "--input-names": (options.input_names, signature.inputs, keys_of_inputs(options, inputs)),
        "--output-names": (options.output_names, signature.outputs, signature.output_structure.keys()),
    }
    for option, (given, ports, keys) in sides.items():
        if given and len(renamed := off_their_keys([port.name for port in ports], keys)) > 1:
            warn_caller(f"{option} gives {', '.join(renamed)}.")
