"""Runs the Python samples of the README and docs/, and follows their links.

A page's samples run in order, in an empty folder, with no names but those that they define. Where there is no GPU,
`on_this_machine` and `evaluated_engines` stand in for one, and nothing else does.
"""

import contextlib
import doctest
import json
import re
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import torch2trt
from support import HAS_GPU
from torch2trt import TRTModule, _trt
from torch2trt._driver import pipeline
from torch2trt._ir import user_converters

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = [ROOT / "notebooks" / "README.md", *sorted(ROOT.glob("notebooks/*.ipynb"))]
OPTIONAL = "torchvision", "timm", "matplotlib", "safetensors", "onnx"
QUOTING = {"architecture.md": "converters/activation.py"}  # its sample is the product's own code


def samples_of(page):
    return [
        textwrap.dedent(code)
        for code in re.findall(r"(?ms)^ *```(?:python3?|py|pycon)\n(.*?)^ *```", page.read_text("utf-8"))
    ]


def on_this_machine(code):
    return code if HAS_GPU else code.replace(".cuda()", ".cpu()").replace('"cuda"', '"cpu"')


def refusal_of(code):
    """The error that a sample must give on a machine that lacks what it asks for."""
    if "DeviceType.DLA" in code and not (HAS_GPU and _trt.library().Builder(_trt.logger()).num_DLA_cores):
        return pytest.raises(torch2trt.ConversionError, match="finds none on this machine")
    if "target=" in code and not _trt.builds_without_gpu():
        return pytest.raises(torch2trt.ConversionError, match="builds only for the GPU in this machine")
    if ".profile(" in code and not HAS_GPU:
        return pytest.raises(RuntimeError, match="GPU is needed")
    return contextlib.nullcontext()


@pytest.fixture
def conversions(monkeypatch):
    """Each model that has been converted, with its inputs and the result."""
    made, convert = [], pipeline.convert

    def recording(model, inputs, arguments):
        made.append((model, inputs, convert(model, inputs, arguments)))
        return made[-1][-1]

    monkeypatch.setattr(pipeline, "convert", recording)
    return made


@pytest.fixture
def evaluated_engines(monkeypatch, conversions):
    """With no GPU, a call computes the network that the module's engine was built from, even if it was loaded."""

    def forward(module, *inputs, **named):
        plan = module.engine.serialize()
        original = next(converted for *_, converted in conversions if converted.engine.serialize() == plan)
        return torch2trt.reference(original)(*inputs, **named)

    if not HAS_GPU:
        monkeypatch.setattr(TRTModule, "forward", forward)


def run(code, path, names):
    if code.startswith(">>>"):
        session = doctest.DocTestParser().get_doctest(code, names, path.name, str(path), 0)
        assert not doctest.DocTestRunner(verbose=False).run(session).failed
    else:
        path.write_text(code, "utf-8")  # errors and diagnoses quote the model's lines
        exec(compile(code, str(path), "exec"), names)


@pytest.mark.filterwarnings("ignore:This engine is for")
@pytest.mark.usefixtures("evaluated_engines")
@pytest.mark.parametrize("page", [p for p in PAGES if samples_of(p) and p.name not in QUOTING], ids=lambda p: p.name)
def test_the_samples_run_and_their_engines_agree_with_eager(page, conversions, tmp_path, monkeypatch):
    samples, names, checked = samples_of(page), {"__name__": "__main__"}, 0
    for package in OPTIONAL:
        if re.search(rf"(?m)^(>>> )?(import|from) {package}\b", "".join(samples)):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_converters, "ATEN_CONVERTERS", {})
    for number, code in enumerate(samples, 1):
        with refusal_of(code):
            run(on_this_machine(code), tmp_path / f"sample_{number}.py", names)
        for model, inputs, converted in conversions[checked:]:
            report = torch2trt.verify(model, converted, inputs)
            assert report, f"sample {number}:\n{report}"
        checked = len(conversions)


@pytest.mark.parametrize("page, source", QUOTING.items())
def test_quoted_code_is_the_products(page, source):
    (sample,) = samples_of(ROOT / "docs" / page)
    assert sample in (ROOT / source).read_text("utf-8")


def test_the_readmes_example_has_five_lines():
    assert len([line for line in samples_of(ROOT / "README.md")[0].splitlines() if line]) == 5


def tokens_of(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return pytest.importorskip("markdown_it").MarkdownIt().enable("table").parse(text)


def links_of(page):
    """Each link that stays in the project, as a path and an anchor."""
    marks = [mark for token in tokens_of(page) for mark in token.children or ()]
    addresses = [
        urlsplit(mark.attrs.get("href") or mark.attrs["src"])
        for mark in marks
        if mark.tag in ("a", "img") and mark.attrs
    ]
    return [
        ((page.parent / unquote(a.path)).resolve() if a.path else page, a.fragment) for a in addresses if not a.scheme
    ]


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    headings = [text for opening, text in zip(tokens, tokens[1:]) if opening.type == "heading_open"]
    titles = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, *NOTEBOOKS], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = links_of(page)
    assert [str(path) for path, _ in links if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in links if anchor and anchor not in anchors_of(path)] == []


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links_of(ROOT / "README.md")} == set()
