"""`torch2trt doctor`."""

from __future__ import annotations

import argparse
import contextlib
import getpass
import os
import re
import sys
import textwrap
import warnings
from typing import Any

from ..._base.trees import map_leaves
from .. import machine
from ..outcome import Exit, Outcome, table
from . import isolation

_LABELS = {
    "python": "Python",
    "system": "System",
    "jetson": "Jetson",
    "cuda": "torch's CUDA",
    "gpu": "GPU",
    "tensorrt": "TensorRT",
    "plugins": "Plugins",
}
_TITLES = {"failures": "The five failures", "checks": "Precisions and safeguards", "probes": "Probes"}


def run(options: argparse.Namespace) -> Outcome:
    with warnings.catch_warnings(record=True) as cautions:  # torch warns of a driver that is too old
        parts, advice = machine.described()
    facts: dict[str, Any] = {"machine": parts, "advice": advice + [str(caution.message) for caution in cautions]}
    can_run = parts["gpu"] and parts["tensorrt"]
    facts.update(_tried() if can_run else {group: [] for group in _TITLES})
    facts = map_leaves(str, anonymous, facts)
    if not can_run:
        return Outcome(_text(facts), facts, Exit.UNAVAILABLE)
    is_right = all(result["status"] == "ok" for result in facts["failures"] + facts["checks"])
    return Outcome(_text(facts), facts, Exit.OK if is_right else Exit.MISMATCH)


def _tried() -> dict[str, list[dict[str, str]]]:
    from . import checks, trials  # the converters need TensorRT

    # The probes come first, so that the conversions go by their new verdicts.
    groups = {"probes": trials.of_probes(), "failures": trials.of_failures(), "checks": checks.by_name()}
    every = [(group, name) for group in groups for name in groups[group]]
    results: dict[str, list[dict[str, str]]] = {group: [] for group in _TITLES}
    for place, (status, details) in enumerate(isolation.results([groups[group][name] for group, name in every])):
        group, name = every[place]
        results[group].append({"name": name, "status": status, "details": details})
        if sys.stderr.isatty():
            end = "\n" if place + 1 == len(every) else ""
            print(f"\rTried {place + 1} of {len(every)}", end=end, file=sys.stderr, flush=True)
    return results


def anonymous(text: str) -> str:
    """The user's name is replaced only in paths: on a Jetson it is often "nvidia"."""
    home = os.path.expanduser("~").rstrip("/")
    homes = [re.escape(home)] * bool(home) + [r"/home/[^/\s]+"]
    text = re.sub(rf"(?:{'|'.join(homes)})(?![\w-])", "~", text)
    with contextlib.suppress(KeyError, OSError):  # in a container, the user may have no name
        name = re.compile(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])")
        text = re.sub(r"/\S+", lambda path: name.sub("USER", path[0]), text)
    return text


def _text(facts: dict[str, Any]) -> str:
    parts = {key: value or "none" for key, value in facts["machine"].items() if value or key != "jetson"}
    sections = [table([(_LABELS.get(key, key), value) for key, value in parts.items()])]
    if facts["advice"]:
        sections.append("\n".join(["To do", *("  - " + line.replace("\n", "\n    ") for line in facts["advice"])]))
    if not facts["failures"]:
        return "\n\n".join([*sections, "The trials were not run: they need a GPU and TensorRT."])
    for group, title in _TITLES.items():
        results = facts[group]
        lines = [f"{title}: {sum(result['status'] == 'ok' for result in results)} of {len(results)} ok"]
        for result in results:
            lines.append(f"  {'ok' if result['status'] == 'ok' else result['status'].upper():<7}{result['name']}")
            lines.append(textwrap.indent(result["details"], " " * 11))
        sections.append("\n".join(filter(None, lines)))
    if any(result["status"] != "ok" for result in facts["probes"]):
        sections.append("Where a probe is not ok, conversion takes a slower, exact route.")
    return "\n\n".join(sections)
