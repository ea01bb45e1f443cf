"""The package has the public names that it promises and no others, and docs/reference/api.md describes each."""

import ast
import dataclasses
import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import torch2trt
from support import HAS_GPU, as_module, convert, floats, on_device
from torch2trt._runtime.profiling import LayerTime, Profile
from torch2trt._tools.dynamo.report import Placement

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"(?ms)^#+ ([^\n]*)\n(.*?)(?=^##+ |\Z)", PAGE))


def words(text):
    return set(text.split())


# Released versions promise these, so a name may be added but never taken away.
IN_THE_PACKAGE = words("""
    torch2trt check verify diagnose reference refit compile_report aten_converter tensorrt_converter TRTModule
    ConversionError UnsupportedOpError BuildError __version__
    Dataset ListDataset TensorBatchDataset DatasetCalibrator DEFAULT_CALIBRATION_ALGORITHM Flattener Flatten Unflatten
    CONVERTERS ConversionContext get_conversion_context get_arg set_layer_precision
    add_missing_trt_tensors add_trt_constant broadcast_trt_tensors trt_
    IntWrapper SizeWrapper make_int_wrapper make_size_wrapper use_shape_wrapping
    torch_dim_resolve_negative torch_dim_to_trt_axes check_torch_dtype trt_int_dtype
    torch_dtype_to_trt torch_dtype_from_trt torch_device_to_trt torch_device_from_trt
    default_input_names default_output_names trt_num_inputs trt_num_outputs trt_version torch_version
    trt torch nn np math
""")
SUBMODULES = {
    **dict.fromkeys(words("torch2trt trt_module dataset_calibrator flattener flatten_module misc_utils"), frozenset()),
    **dict.fromkeys(words("converters plugins"), frozenset()),
    "dataset": words("FolderDataset DatasetRecorder"),
    "module_test": words("add_module_test MODULE_TESTS ModuleTest"),
    "utils": words("trt_network_to_dot_graph"),
    "version_utils": words("Version"),
}
MEMBERS = words("""
    save load export profile enable_profiling cuda_graphs check_int64 check_inputs routes engine context network
    get_state set_state reset_state
    input_names output_names input_flattener output_flattener
""")
RESULTS = {
    "The result of `check`": words("converts text"),
    "The result of `verify`": words("to_dict"),
    "The result of `diagnose`": words(
        "kind operation submodule file line layers keep_float32 hidden_by_marking ran_on builds"
    ),
    "The result of `profile`": words("layers milliseconds to_dict"),
    "An item of a profile's `layers`": words("name milliseconds submodules operations is_complete"),
    "An item of `routes`": words("op where route reason"),
    "The result of `compile_report`": words("graphs"),
    "A part of a compiled graph": words("runs_in operations where reason engines calls_in_pytorch"),
}
FOR_THE_PACKAGE_ITSELF = words("engine_of module_of replace_engine running_signature run_beside_the_state")


def public(names):
    return {name for name in names if not name.startswith("_")}


def defined_in(module):
    """Its functions, classes and constants, without what it imports and its type variables."""
    tree = ast.parse(inspect.getsource(module))
    definitions = {node.name for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    assignments = [node for node in tree.body if isinstance(node, (ast.Assign, ast.AnnAssign))]
    targets = {(node.targets[0] if isinstance(node, ast.Assign) else node.target).id for node in assignments}
    return public(name for name in definitions | targets if type(getattr(module, name)).__name__ != "TypeVar")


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
    assert public(dir(conversion[2])) - set(dir(nn.Module())) == MEMBERS


def test_results_have_the_listed_members(conversion):
    model, inputs, converted = conversion
    layer = LayerTime(*(None for _ in dataclasses.fields(LayerTime)))  # only a GPU gives real ones
    results = [
        torch2trt.check(model, inputs),
        torch2trt.verify(model, converted, inputs),
        torch2trt.diagnose(model, inputs, plugins=False),
        Profile((layer,)),
        layer,
        converted.routes[0],
        torch2trt.compile_report(),
        Placement("engine", (), "", "", (), {}),
    ]
    assert {title: public(dir(result)) - set(dir(tuple)) for title, result in zip(RESULTS, results)} == RESULTS


def test_the_page_is_what_the_docstrings_give():
    markdown = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))["markdown"]
    assert markdown() == PAGE, "Run: .venv/bin/python scripts/api_reference.py"


def names_in(text):
    return set(re.findall(r"(?m)`(?:\w+\.)?(\w+)[`(]", text))


def test_the_page_has_every_public_name():
    assert IN_THE_PACKAGE - names_in(PAGE) - set(SECTIONS) == set()
    assert set(SUBMODULES).union(*SUBMODULES.values()) - names_in(SECTIONS["Submodules"]) == set()
    assert {name for name in MEMBERS - names_in(SECTIONS["TRTModule"]) if f"TRTModule.{name}" not in SECTIONS} == set()
    assert {(title, name) for title in RESULTS for name in RESULTS[title] - names_in(SECTIONS[title])} == set()
    assert re.findall(r"(?m)^\| (`.*`) \|  \|$", PAGE) == [], "These have no docstring"


def test_each_argument_of_a_conversion_is_documented():
    arguments = set(inspect.signature(torch2trt.torch2trt).parameters) - {"kwargs"}
    assert arguments - names_in(SECTIONS["torch2trt"]) == set()


EXAMPLES = {title: re.findall(r"(?s)Example:\n\n```python\n(.*?)```", text) for title, text in SECTIONS.items()}


@pytest.mark.backend
@pytest.mark.filterwarnings("ignore:This engine is for")
@pytest.mark.parametrize("title", [title for title, examples in EXAMPLES.items() if examples])
def test_the_examples_run(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not HAS_GPU:
        monkeypatch.setattr(torch2trt.TRTModule, "forward", lambda self, *a, **k: torch2trt.reference(self)(*a, **k))
    for example in EXAMPLES[title]:
        code = example if HAS_GPU else example.replace(".cuda()", ".cpu()")
        names = {"__name__": "__main__", "torch": torch, "nn": nn, "torch2trt": torch2trt}
        if code.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(code, names, title, None, 0)
            assert not doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(session).failed
        else:
            exec(code, names)
