"""Adds a version of a model to a repository of Triton Inference Server."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Callable, Mapping

from ...._base.errors import warn_caller
from ...._ir.signature import Signature
from .. import folder
from ..manifest import Entry
from . import config, edits

_CHECKED = "_checked"
_SCRIPT = Path(__file__).with_name("checked_model.py")


def folder_in(repository: Path, name: object) -> Path:
    if not isinstance(name, str):
        raise TypeError(f"triton is the model's name in the repository, so it must be a string, not {name!r}.")
    if name.strip() in ("", ".", "..") or any(character in name for character in "/\\\0"):
        raise ValueError(f"triton={name!r} cannot be the name of a folder in {repository}. Give a plain name.")
    if (repository / name).resolve().parent != repository.resolve():
        raise ValueError(f"{repository / name} is a link that leads out of the repository. Choose another name.")
    if (repository / folder.TRITON_CONFIG).exists():
        raise ValueError(f"{repository} is one model's folder, and Triton looks for none inside it. Give its parent.")
    return repository / name


def check_room(model: Path) -> None:
    """Raises for what would stop any engine. Whether an edit conflicts depends on the engine's tensors and batch."""
    if folder.TRITON_CONFIG in folder.check_room(model, [folder.TRITON_CONFIG], {}, keeps_versions=True):
        edits.read(model / folder.TRITON_CONFIG)


def add_version(
    model: Path, plan: bytes, others: Mapping[str, bytes], entry: Entry, signature: Signature | None, checks: bool
) -> None:
    """With `checks`, also of the model that stands before it and does what `TRTModule` would."""
    front = folder_in(model.parent, model.name + _CHECKED)
    version = max(_versions_in(model) | _versions_in(front), default=0) + 1
    earlier = folder.manifests_in(model)
    # The versions share one configuration, and any of them may be served again.
    batched = _versions_in(model) & set(earlier[-1].get("triton", {}).get("batched_versions", ()) if earlier else ())
    obstacle = _obstacle_to_batching(signature, entry)
    batched |= set() if obstacle else {version}
    if not obstacle and (unproven := _versions_in(model) - batched):
        obstacle = f"Version {min(unproven)} may mix rows. Delete {model / str(min(unproven))}, and export again."
    duties = _duties(entry)
    has_front = checks and bool(duties or folder.manifests_in(front)) and config.can_be_checked(entry)
    serving = {
        "model": model.name,
        "version": version,
        "max_batch_size": 0 if obstacle else min(x["max_shape"][0] for x in entry["inputs"]),
        "not_batched_because": obstacle or None,
        "batched_versions": sorted(batched),
        "checked_model": front.name if has_front else None,
    }
    entry = {"engine": f"{version}/model.plan", **entry, "triton": serving}
    text = _configuration(model, config.of_engine, entry)
    # The configuration goes first, so that a server which polls never batches a version that it must not.
    exports = [(model, {folder.TRITON_CONFIG: text, **others, entry["engine"]: plan}, entry)]
    if has_front:
        contents = {
            folder.TRITON_CONFIG: _configuration(front, config.of_checked_model, entry),
            f"{version}/model.py": _SCRIPT.read_bytes(),
            f"{version}/{folder.MANIFEST}": json.dumps(entry, indent=2).encode(),
        }
        exports.append((front, contents, {**entry, "engine": None}))
    for place, contents, _ in exports:
        folder.check_room(place, contents, {}, keeps_versions=True)
    for place, contents, description in exports:
        folder.write(place, contents, description, keeps_versions=True)
    _tell(entry, duties, edits.batches(text), checks)
    if not has_front and _versions_in(front) and (front / folder.MANIFEST).exists():
        warn_caller(
            f"{front.name} has no version {version}, so it still calls version {max(_versions_in(front))} of "
            f"{model.name}, which Triton by default no longer serves. Delete {front}, or export with its checks."
        )


def _versions_in(model: Path) -> set[int]:
    return {int(path.name) for path in model.glob("*") if re.fullmatch("[0-9]+", path.name)}


def _obstacle_to_batching(signature: Signature | None, entry: Entry) -> str:
    if signature is None or signature.mixes_rows is None:
        return "The engine does not record whether its rows are independent. Convert the model with this torch2trt."
    if signature.mixes_rows or not entry["checks"]:
        return signature.mixes_rows
    first = entry["checks"][0]
    return f"The output {first['output']} is one flag for the whole batch, for this: {first['messages'][0]}"


def _duties(entry: Entry) -> list[str]:
    """What `TRTModule` does around the engine."""
    found = {
        "test the conditions on shapes": entry["conditions"],
        "test the limits on values": entry["limits"],
        f"test the flags in {' and '.join(check['output'] for check in entry['checks'] or ())}": entry["checks"],
        "cut the padded results": any(y["padded"] for y in entry["outputs"] or ()),
    }
    return [duty for duty, is_needed in found.items() if is_needed]


def _configuration(model: Path, made: Callable[[str, Entry], str], entry: Entry) -> bytes:
    path, new = model / folder.TRITON_CONFIG, made(model.name, entry)
    olds = [made(model.name, each) for each in folder.manifests_in(model) if folder.TRITON_CONFIG in each["sha256"]]
    return edits.merged(path, olds, new) if olds and path.is_file() else new.encode()


def _tell(entry: Entry, duties: list[str], is_batched: bool, checks: bool) -> None:
    serving, name = entry["triton"], entry["triton"]["model"]
    obstacle = serving["not_batched_because"]
    if entry["inputs"] is None:
        warn_caller(
            "This engine was built elsewhere and cannot be read with no GPU, so config.pbtxt lists no tensors. "
            "Triton will take axis 0 for a batch, and join requests along it. If it is not one, export on a GPU."
        )
    elif obstacle and is_batched:
        warn_caller(f"Your config.pbtxt lets Triton join requests to {name}, which may change results. {obstacle}")
    elif obstacle and any(x["min_shape"][:1] != x["max_shape"][:1] for x in entry["inputs"]):
        warn_caller(f"Triton will not join requests to {name}. {obstacle}")
    if duties and checks:
        if serving["checked_model"]:
            advice = f"Send requests to {serving['checked_model']}, which does."
        else:
            advice = "Its client must, by the manifest: a model that would needs every dtype known, and none bfloat16."
        warn_caller(f"In Triton, {name} itself does not {', or '.join(duties)}. {advice}")
