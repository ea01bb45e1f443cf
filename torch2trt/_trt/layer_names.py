"""Traces an engine's layers back to the model. Lowering names each layer "<submodule> <op> #<number>"."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from .. import _trt

# What TensorRT puts between the names of the layers that it has fused, and before a name to make another from it.
_JOINTS = re.compile(r" \+ | \|\| |, | -> |\.\.\.|[\x1e\x1f]")
_PREFIXES = re.compile(
    r"(?:Reformatting \w+ for \w+ Tensor \d+ to |PWN\(|\{ForeignNode\[|\d+-layer MLP: |shuffle_between_"
    r"|(?:copied_)?(?:reshape|squeeze|unsqueeze)_(?:node_)?(?:before|after)_)*"
)
_OWN = re.compile(r"(?:(.+?) )??(\w+\.\w+)\.\w+ #\d+")
_OF_NO_OP = re.compile(r"\S+ #\d+")  # a cast of an input or an output, or a check


class Origin(NamedTuple):
    submodules: tuple[str, ...]  # "" is the model's own forward
    operations: tuple[str, ...]
    is_complete: bool  # otherwise the layer holds more than these


def origin_of(text: str) -> Origin:
    """`text` is the name of an engine's layer, or its metadata."""
    joined = re.sub(r"(#\d+)_and_", r"\1, ", text)
    parts = [_PREFIXES.sub("", part, count=1) for part in _JOINTS.split(joined) if part]
    found = [own for own in map(_OWN.match, parts) if own]
    is_region = "{ForeignNode[" in text and "..." in text  # it is named after its first and last layers alone
    return Origin(
        tuple(dict.fromkeys(own[1] or "" for own in found)),
        tuple(dict.fromkeys(own[2].partition(".")[2] for own in found)),
        bool(found) and not is_region and all(_OWN.match(part) or _OF_NO_OP.match(part) for part in parts),
    )


def numbers_in(text: str) -> list[str]:
    """Of the layers that a message or a fused layer names. TensorRT keeps these when it adds to a name."""
    return re.findall(r" #(\d+)", text)


def keep_in_metadata(network: Any) -> None:
    """The graph compiler gives its kernels names of its own. Only a detailed engine keeps their layers' metadata."""
    if hasattr(_trt.library().ILayer, "metadata"):
        for layer in _trt.layers_of(network):
            layer.metadata = layer.metadata or layer.name


def read_metadata(engine: Any, context: Any) -> dict[str, str]:
    """By the names of the engine's layers. It is empty for an engine that has none."""
    trt = _trt.library()
    if engine.profiling_verbosity != trt.ProfilingVerbosity.DETAILED:
        return {}
    inspector = engine.create_engine_inspector()
    inspector.execution_context = context
    try:
        layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON), strict=False)["Layers"]
    except (KeyError, TypeError, ValueError):
        return {}
    return {layer.get("Name", ""): layer.get("Metadata", "") for layer in layers if isinstance(layer, dict)}
