"""`torch2trt inspect`."""

from __future__ import annotations

import argparse
from typing import Any

from .._ir.limits import Limit
from .._ir.routes import Route
from .._runtime.description import form_of
from .._runtime.export import manifest
from .._trt.plugins import library
from . import machine, saved
from .outcome import Failure, Outcome, one_line, table


def run(options: argparse.Namespace) -> Outcome:
    file = saved.read(options.file)
    try:
        machine.need_gpu("Loading the engine")
        file.load()
        obstacle = None
    except Failure as failure:
        obstacle = None if file.engine.is_loaded else str(failure)
    facts = {**facts_of(file), "not_loaded_because": obstacle}
    return Outcome(text_of(facts) + (f"\n\nThe engine itself was not read. {obstacle}" if obstacle else ""), facts)


def facts_of(file: saved.Saved) -> dict[str, Any]:
    """Tensors are described as in an export's manifest, with None for what cannot be known."""
    engine = file.engine
    entry = manifest.describe(engine)
    if file.manifest and (file.manifest["checks"] is not None or entry["inputs"] is None):
        entry = file.manifest
    if signature := engine.signature:
        for output, shape in zip(entry["outputs"], signature.output_shapes):
            output["shape"] = output["shape"] or [length if isinstance(length, int) else -1 for length in shape]
    names = {"inputs": file.names.input_names, "outputs": file.names.output_names}
    return {
        "path": str(file.path),
        "kind": file.kind,
        "format_version": file.format_version,
        "engine_bytes": len(file.data),
        "built_with": engine.built_with and str(engine.built_with),
        "precision": signature and signature.precision,
        "refittable": bool(engine.recipe),
        **{side: entry[side] or [{"name": name} for name in names[side] or ()] or None for side in names},
        "conditions": entry["conditions"],
        "checks": entry["checks"],
        "limits": entry.get("limits"),  # a manifest of format 1 has none
        "plugins": library.named_in(file.data),
        "routes": [route._asdict() for route in engine.routes],
    }


def text_of(facts: dict[str, Any]) -> str:
    kind, version = facts["kind"], facts.get("format_version")
    is_nvidias = kind == "checkpoint" and "format_version" in facts and not version
    origin = " of NVIDIA's torch2trt" if is_nvidias else f", format {version}" if version else ""
    lists = {
        "Inputs": [_tensor(tensor) for tensor in facts["inputs"] or ()] or ["unknown"],
        "Outputs": [_tensor(tensor) for tensor in facts["outputs"] or ()] or ["unknown"],
        "Limits": [
            f"{one_line(limit['input'])}: {Limit(limit['magnitude'], tuple(limit['takes']))}"
            for limit in facts["limits"] or ()
        ],
        "Refittable": ["yes"] * facts["refittable"],
        "Plugins": facts["plugins"],
        "Conditions": [condition["message"] for condition in facts["conditions"] or ()],
        "Routes": [str(Route(**route)) for route in facts["routes"]],
    }
    return table(
        [
            ("File", f"{one_line(facts['path'])} ({kind}{origin})"),
            ("Engine", f"{facts['engine_bytes']:,} bytes"),
            ("Built with", facts["built_with"] or "unknown"),
            ("Precision", facts["precision"] or "unknown"),
            *((label, "\n".join(lines)) for label, lines in lists.items() if lines),
        ]
    )


def _tensor(tensor: manifest.Entry) -> str:
    inner = tensor.get("engine_dtype")
    notes = [f"{inner} in the engine"] if inner and tensor.get("torch_dtype") not in (None, inner) else []
    notes += [tensor["role"].replace("_", " ")] if tensor.get("role") not in (None, "result") else []
    notes += ["padded"] if tensor.get("padded") else []
    named = ": ".join(filter(None, [one_line(tensor["name"]), form_of(tensor)]))
    return named + "".join(f" ({note})" for note in notes)
