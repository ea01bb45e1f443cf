"""Runs the Python samples of the README and docs/, and follows their links.

A page's samples run in order, in an empty folder, with no names but those that they define. Where there is no GPU,
`on_this_machine` and `evaluated_engines` stand in for one. The detector whose weights would be downloaded is a tiny one
of the same class.

In the guide, a text block right after a sample is what the sample must print. Output that depends on the machine comes
after a sentence that names the machine, and is not compared.
"""

import contextlib
import doctest
import functools
import json
import re
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import torch2trt
from support import HAS_GPU
from support.compiling import fresh_backend
from support.stepping import evaluated_calls
from torch2trt import _trt
from torch2trt._cli import main
from torch2trt._ir import user_converters

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
GUIDE = sorted(DOCS.glob("guide/*.md"))
COMMAND_GUIDE = DOCS / "guide" / "command-line.md"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
OTHERS = [ROOT / "CHANGELOG.md", ROOT / "notebooks" / "README.md", *sorted(ROOT.glob("notebooks/*.ipynb"))]
OPTIONAL = "torchvision", "timm", "matplotlib", "safetensors", "onnx", "skimage", "PIL", "transformers"
DETECTOR = "detection.fasterrcnn_mobilenet_v3_large_320_fpn"
SAMPLE = re.compile(r"(?ms)^ *```(?:python3?|py|pycon)\n(.*?)^ *```(?:\n\n```text\n(.*?)^```)?")
QUOTE = re.compile(r"# ((?:converters|torch2trt)/\S+\.py)\n")  # the first line of the product's own code


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    """Each block of Python, and the text right after it."""
    return [(textwrap.dedent(code), text) for code, text in SAMPLE.findall(page.read_text("utf-8"))]


def samples_of(page):
    if page == DOCS / "reference" / "api.md":  # test_api.py runs the docstrings' examples
        return []
    return [(code, text) for code, text in blocks_of(page) if not QUOTE.match(code)]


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
    made, convert = [], torch2trt.torch2trt

    def recording(model, inputs, **options):
        made.append((model, inputs, convert(model, inputs, **options)))
        return made[-1][-1]

    monkeypatch.setattr(torch2trt, "torch2trt", recording)
    return made


@pytest.fixture
def evaluated_engines(conversions):
    """With no GPU, a call computes the network that the module's engine was built from, even if it was loaded."""
    with evaluated_calls(lambda: [converted for *_, converted in conversions]):
        yield


@pytest.fixture
def compile_backend(page):
    with fresh_backend() if 'backend="torch2trt"' in page.read_text("utf-8") else contextlib.nullcontext():
        yield


def run(code, path, names):
    if code.startswith(">>>"):
        session = doctest.DocTestParser().get_doctest(code, names, path.name, str(path), 0)
        assert not doctest.DocTestRunner(verbose=False).run(session).failed
    else:
        path.write_text(code, "utf-8")  # errors and diagnoses quote the model's lines
        exec(compile(code, str(path), "exec"), names)


@pytest.mark.filterwarnings("ignore:This engine is for")
@pytest.mark.usefixtures("evaluated_engines", "compile_backend")
@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page)], ids=name_of)
def test_the_samples_run_and_their_engines_agree_with_eager(page, conversions, tmp_path, monkeypatch, capsys):
    samples, names, checked = samples_of(page), {"__name__": "__main__"}, 0
    for package in OPTIONAL:
        if any(re.search(rf"(?m)^(>>> )?(import|from) {package}\b", code) for code, _ in samples):
            pytest.importorskip(package)
    if any(DETECTOR in code for code, _ in samples):
        from support.detectors import tiny_faster_rcnn

        monkeypatch.setattr(f"torchvision.models.{DETECTOR}", lambda **options: tiny_faster_rcnn())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_converters, "ATEN_CONVERTERS", {})
    for number, (code, text) in enumerate(samples, 1):
        with refusal_of(code):
            run(on_this_machine(code), tmp_path / f"example_{number}.py", names)
        printed = capsys.readouterr().out.replace(f"{tmp_path}/", "")
        if text and page in GUIDE:
            assert printed == text
        for model, inputs, converted in conversions[checked:]:
            report = torch2trt.verify(model, converted, inputs)
            assert report, f"sample {number}:\n{report}"
        checked = len(conversions)


@pytest.mark.parametrize("page", GUIDE, ids=name_of)
def test_a_guide_opens_with_a_conversion(page):
    assert "torch2trt(" in samples_of(page)[0][0] or page == COMMAND_GUIDE


@pytest.mark.backend
@pytest.mark.filterwarnings("ignore:This engine is for")
def test_the_commands_of_their_guide_succeed(tmp_path, monkeypatch):
    pytest.importorskip("PIL"), pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run("".join(code for code, _ in samples_of(COMMAND_GUIDE)), tmp_path / "files.py", {})
    commands = re.findall(r"(?m)^torch2trt (.*)", COMMAND_GUIDE.read_text("utf-8"))
    assert commands and [line for line in commands if main(line.split())] == []
    assert (tmp_path / "models" / "pets" / "1" / "model.plan").is_file()


def test_quoted_code_is_the_products():
    for code, _ in [block for page in PAGES for block in blocks_of(page)]:
        if quote := QUOTE.match(code):
            assert code[quote.end() :] in (ROOT / quote[1]).read_text("utf-8")


def test_the_readmes_example_has_five_lines():
    assert len([line for line in samples_of(ROOT / "README.md")[0][0].splitlines() if line]) == 5


@functools.lru_cache(maxsize=None)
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
    slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{slug}-{repeat}" if repeat else slug for slug in slugs for repeat in range(slugs.count(slug))}


@pytest.mark.parametrize("page", [*PAGES, *OTHERS], ids=name_of)
def test_links_lead_somewhere(page):
    links = links_of(page)
    assert [str(path) for path, _ in links if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in links if anchor and anchor not in anchors_of(path)] == []


def test_the_index_links_every_page():
    linked = {path for path, _ in links_of(DOCS / "index.md")}
    assert set(PAGES) - linked == {ROOT / "README.md", DOCS / "index.md"}


@pytest.mark.parametrize("page", sorted(DOCS.rglob("*.md")), ids=name_of)
def test_the_source_files_that_a_page_names_exist(page):
    """The internals leave out `torch2trt/`, and their table of capture's steps `_capture/` too."""
    folders = ROOT, ROOT / "torch2trt", ROOT / "torch2trt" / "_capture"
    text = page.read_text("utf-8")
    paths = re.findall(r"\b(?<!/)(?:tests|scripts|benchmarks|examples|converters)/[\w/]+\.py", text)
    if page.parent.name == "internals":
        paths += re.findall(r"`(\w+/(?:[\w/]+(?:/|\.\w+))?)`", text)
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
