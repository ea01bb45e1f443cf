"""docs/api.md and the package agree on what is public."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from torch import nn

import torch2trt
from support import as_module, convert, floats, on_device
from torch2trt._runtime.profiling import LayerTime, Profile

ROOT = Path(__file__).resolve().parents[2]
SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / "api.md").read_text("utf-8")))


def rows(section):
    """The cells of each row of the section's table."""
    lines = [line for line in SECTIONS[section].splitlines() if line.startswith("|")][2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def names_in(*cells):
    return {name for cell in cells for name in re.findall(r"`(\w+)[`(]", cell)}


def listed(*sections):
    return names_in(*(row[0] for section in sections for row in rows(section)))


def public(names):
    return {name for name in names if not name.startswith("_")}


def defined_in(module):
    """Its functions, classes and constants, without what it imports and its type variables."""
    tree = ast.parse(inspect.getsource(module))
    definitions = {node.name for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    assignments = [node for node in tree.body if isinstance(node, (ast.Assign, ast.AnnAssign))]
    targets = {(node.targets[0] if isinstance(node, ast.Assign) else node.target).id for node in assignments}
    return public(name for name in definitions | targets if type(getattr(module, name)).__name__ != "TypeVar")


FOR_THE_PACKAGE_ITSELF = {"engine_of", "module_of", "running_signature"}  # which `__all__` leaves out
IN_THE_PACKAGE = listed("Functions and classes", "Kept for NVIDIA's torch2trt")
SUBMODULES = {name: names_in(row[1]) for row in rows("Submodules") for name in names_in(row[0])}


@pytest.fixture(scope="module")
def conversion():
    model, inputs = as_module(nn.Upsample(scale_factor=2)), on_device([floats(1, 1, 2, 3)])
    return model, inputs, convert(model, *inputs)


def test_the_package_has_the_listed_names_and_no_others():
    assert sorted(torch2trt.__all__) == sorted(public(IN_THE_PACKAGE))
    assert all(hasattr(torch2trt, name) for name in IN_THE_PACKAGE)
    assert public(vars(torch2trt)) - IN_THE_PACKAGE - set(SUBMODULES) == set()


def test_the_submodules_are_those_listed():
    own = {module.name for module in pkgutil.iter_modules([str(ROOT / "torch2trt")])}
    assert public(own) | {"converters", "plugins"} == set(SUBMODULES)
    assert public(module.name for module in pkgutil.iter_modules([str(ROOT / "plugins")])) == set()


@pytest.mark.parametrize("name", sorted(SUBMODULES))
def test_a_submodule_defines_only_listed_names(name):
    module = importlib.import_module(f"torch2trt.{name}")
    defined = defined_in(module) - (FOR_THE_PACKAGE_ITSELF if name == "trt_module" else set())
    assert (defined | set(getattr(module, "__all__", ()))) - IN_THE_PACKAGE == SUBMODULES[name]


def test_a_converted_module_has_the_listed_members(conversion):
    assert public(dir(conversion[2])) - set(dir(nn.Module())) == listed("TRTModule")


def test_results_have_the_listed_members(conversion):
    model, inputs, converted = conversion
    layer = LayerTime(*(None for _ in dataclasses.fields(LayerTime)))  # only a GPU gives real ones
    results = {
        "`check`": torch2trt.check(model, inputs),
        "`verify`": torch2trt.verify(model, converted, inputs),
        "`diagnose`": torch2trt.diagnose(model, inputs, plugins=False),
        "`profile`": Profile((layer,)),
        "An item of a profile's `layers`": layer,
        "An item of `routes`": converted.routes[0],
    }
    members = {source: public(dir(result)) - set(dir(tuple)) for source, result in results.items()}
    assert members == {source: names_in(has) for source, has, _ in rows("Results")}


def spelled(function):
    """Its parameters as the page writes them, with no annotations and no self."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]


@pytest.mark.parametrize("section, owner", [("Functions and classes", torch2trt), ("TRTModule", torch2trt.TRTModule)])
def test_the_signatures_are_the_functions_own(section, owner):
    written = dict(re.findall(r"`(\w+)\((.*?)\)`", " ".join(row[0] for row in rows(section))))
    whole = {name: parameters for name, parameters in written.items() if not parameters.endswith("...")}
    assert whole and whole == {name: spelled(getattr(owner, name)) for name in whole}


def test_each_argument_of_a_conversion_is_documented():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    arguments = set(inspect.signature(torch2trt.torch2trt).parameters) - {"module", "kwargs"}
    assert {name for name in arguments if not re.search(rf"`{name}[`=]", pages)} == set()
