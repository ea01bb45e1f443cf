"""Writes docs/reference/api.md from the package's Google-style docstrings. Run it with the Python of .venv."""

import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

from torch import nn

import torch2trt
from torch2trt._ir.routes import Route
from torch2trt._runtime.profiling import LayerTime, Profile
from torch2trt._tools.check import Verdict
from torch2trt._tools.diagnose.diagnosis import Diagnosis
from torch2trt._tools.dynamo.report import CompileReport, Placement
from torch2trt._tools.verify.report import Report

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "api.md"
FUNCTIONS = (
    *("torch2trt", "check", "verify", "diagnose", "reference", "refit", "compile_report"),
    *("aten_converter", "tensorrt_converter"),
)
ERRORS = "ConversionError", "UnsupportedOpError", "BuildError"
RESULTS = {
    "The result of `check`": Verdict,
    "The result of `verify`": Report,
    "The result of `diagnose`": Diagnosis,
    "The result of `profile`": Profile,
    "An item of a profile's `layers`": LayerTime,
    "An item of `routes`": Route,
    "The result of `compile_report`": CompileReport,
    "A part of a compiled graph": Placement,
}
# These have no docstrings of their own.
VALUES = {
    "CONVERTERS": "Your own `tensorrt_converter` registrations.",
    "DEFAULT_CALIBRATION_ALGORITHM": "The `trt.CalibrationAlgoType` that calibration uses by default.",
    "MODULE_TESTS": "The tests that `add_module_test` has listed.",
}
LIBRARIES = "trt", "torch", "nn", "np", "math"
COLUMNS = {"Args": ("Argument", "Meaning"), "Attributes": ("Attribute", "Meaning"), "Raises": ("Raises", "When")}

INTRODUCTION = """\
<!-- Written by scripts/api_reference.py. Change the docstrings, and run it again. -->
<!-- fmt:off -->
# API

This page lists every public name, with the text that `help()` shows. `torch2trt.__version__` is the package's version.
Any other name may change in any release. The [command](command.md), the [file formats](formats.md) and
[what a converter is given](../guide/custom-converters.md) are public too."""
KEPT = """\
## Kept for NVIDIA's torch2trt

[Coming from NVIDIA's torch2trt](../guide/from-nvidia.md) says how these differ from NVIDIA's. The star import also
supplies the libraries {libraries}."""
SUBMODULES = """\
## Submodules

These are kept for NVIDIA's torch2trt too: {names}.
What a submodule imports for its own use is not public. `converters` passes on the package's names, and its own
submodules are not public. `plugins` has nothing to import: it is [a command](plugins.md#building).

These names are only in a submodule:"""


def spelled(names):
    return ", ".join(f"`{name}`" for name in names)


def table(header, rows):
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])


def code(text):
    return f"```python\n{text}\n```"


def call(name, function):
    """With no annotations, whose text depends on the version of Python."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"


def section(title, body):
    if title in COLUMNS:
        entries = [entry.partition(":") for entry in re.split(r"\n(?=\S)", body)]
        return table(COLUMNS[title], [(spelled(names.split(", ")), text) for names, _, text in entries])
    return f"Example:\n\n{code(body)}" if title.startswith("Example") else f"**{title}:** {body}"


def docstring(thing):
    """As Markdown. An inherited one is left out, since it may be torch's or Python's."""
    pieces = re.split(r"(?m)^([A-Z]\w+):\n((?:(?: .*)?\n)+)", inspect.cleandoc(thing.__doc__ or "") + "\n")
    blocks = [pieces[0]]
    for title, body, prose in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
        blocks += [section(title, textwrap.dedent(body).strip()), prose]
    return "\n\n".join(block.strip() for block in blocks if block.strip())


def summary(thing):
    return docstring(thing).partition("\n\n")[0]


def described(heading, name, thing):
    if isinstance(thing, property):
        return [heading, docstring(thing)]
    return [heading, code(textwrap.fill(call(name, thing), 100, subsequent_indent="    ")), docstring(thing)]


def members(kind, base):
    """Its public methods and properties that `base` lacks, in the order of the source."""
    own = {name: getattr(kind, name) for name in vars(kind) if not name.startswith("_") and not hasattr(base, name)}
    return {name: each for name, each in own.items() if inspect.isroutine(each) or isinstance(each, property)}


def result(title, kind):
    documented = {name: member for name, member in members(kind, tuple).items() if member.__doc__}
    lines = [
        f"- `{name if isinstance(member, property) else call(name, member)}`: {summary(member)}"
        for name, member in documented.items()
    ]
    return [f"### {title}", docstring(kind), "\n".join(lines)]


def row(module, name, prefix=""):
    if name in VALUES:
        return f"`{prefix}{name}`", VALUES[name]
    thing = getattr(module, name)
    has_own_call = not inspect.isclass(thing) or "__init__" in vars(thing)
    return f"`{prefix}{call(name, thing) if has_own_call else name}`", summary(thing)


def submodule_rows(submodules):
    for submodule in submodules:
        module = importlib.import_module(f"torch2trt.{submodule}")
        for name, thing in vars(module).items():
            is_own = name in VALUES or (callable(thing) and thing.__module__ == module.__name__)
            is_public = name in module.__all__ if hasattr(module, "__all__") else not name.startswith("_")
            if is_own and is_public and name not in torch2trt.__all__:
                yield row(module, name, f"{submodule}.")


def markdown():
    blocks = [INTRODUCTION]
    for name in (*FUNCTIONS, "TRTModule"):
        blocks += described(f"## {name}", name, getattr(torch2trt, name))
    for name, member in members(torch2trt.TRTModule, nn.Module).items():
        blocks += described(f"### TRTModule.{name}", name, member)

    blocks.append("## Errors")
    for error in (getattr(torch2trt, name) for name in ERRORS):
        blocks += [f"### {error.__name__}", f"A `{error.__base__.__name__}`. {docstring(error)}"]

    blocks += ["## Results", "Each prints as text. Their classes are not public."]
    for title, kind in RESULTS.items():
        blocks += result(title, kind)

    kept = sorted(set(torch2trt.__all__) - {*FUNCTIONS, "TRTModule", *ERRORS, *LIBRARIES}, key=str.lower)
    blocks += [KEPT.format(libraries=spelled(LIBRARIES)), table(("Name", "Meaning"), [row(torch2trt, n) for n in kept])]

    found = pkgutil.iter_modules([str(Path(torch2trt.__file__).parent)])
    submodules = sorted({each.name for each in found if not each.name.startswith("_")} - {"converters", "plugins"})
    blocks += [SUBMODULES.format(names=spelled(submodules)), table(("Name", "Meaning"), submodule_rows(submodules))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(markdown(), encoding="utf-8")
