"""Writes docs/results/speed.md and its chart from results.json, which a run's figures replace first if it is named."""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from targets import MODEL_PEERS, TARGETS, judged, speedup
from workloads import PEERS

RESULTS = Path(__file__).resolve().with_name("results.json")
DOCS = RESULTS.parents[1] / "docs" / "results"
# Each contender's name on the page, and what it is where that needs saying.
CONTENDERS = {
    "engine": ("engine alone", "Our engine with nothing around it, which gives TensorRT 8's int32 labels"),
    "unchecked": (
        "no input check",
        "Our engine without [the check of its inputs](../reference/limits.md#input-values)",
    ),
    "beside a thread": ("beside a thread", "The default call, in a process with a second thread that only waits"),
    "no plugins": ("plugins=False", "Our conversion without the [plugins](../reference/plugins.md)"),
    "bare layers": ("bare layers", "TensorRT's own layers, with their faults"),
    "ONNX": ("ONNX route", "`torch.onnx.export` and TensorRT's parser"),
    "ONNX graph": ("ONNX route, replayed", "That engine as the bare replay of one CUDA graph"),
    "upstream": ("NVIDIA's torch2trt", "It leaves argmax and topk to PyTorch"),
    "torch.compile": (
        "torch.compile",
        "For a whole model, the bare replay of one CUDA graph, with a channels-last input already in place",
    ),
    "reduce-overhead": ("reduce-overhead", "That mode of `torch.compile`, called as usual"),
}
VARIANTS = ("unchecked", "beside a thread", "no plugins")  # ours, but not for setting against the fastest peer
# For each section, its title, and the peers whose fastest our times are set against.
SECTIONS = {
    "head": ("Bilinear + argmax, half", ["torch.compile"]),
    "topk": ("topk, float32", ["eager", "bare layers"]),
    "nms": ("NMS, float32", ["eager"]),
    "model": ("Whole models, half", MODEL_PEERS),
    "call": ("The cost of a call", ["upstream"]),
    "other": ("Other shapes and forms", ["eager"]),
}
INTRODUCTION = """\
<!-- Written by benchmarks/report.py from benchmarks/results.json. -->
# Speed

These figures are from one {gpu} with TensorRT {tensorrt} and torch {torch}. Times are medians in
microseconds. A bold ratio says how many times as fast torch2trt is. [The method](#method) is at the end.

{first_note}

![Times beside each peer](speed.svg)
"""
CLOCKS = [
    "Operations are timed on the GPU, under a CUDA graph of 20 calls.",
    "NMS, whole models and the cost of a call are timed on the host, as one call and a synchronise.",
]
RUNNING = """\
## Measuring again

```sh
python benchmarks/compare.py <folder> --upstream <a checkout of NVIDIA's torch2trt>
python benchmarks/report.py <folder>   # replaces this page
```

`compare.py` checks each contender's result, and times them in turns. It needs Linux, an idle GPU, torchvision, onnx and
matplotlib. It builds the [plugins](../reference/plugins.md) first, and stops if it cannot. NVIDIA's torch2trt needs
onnx-graphsurgeon. A row is left out without its timm, transformers or ultralytics.

| To | Do this |
| --- | --- |
| Work in short spells | Start the command with `timeout 570`, and repeat it. The quick rows come first |
| Go on with another GPU of the same kind | Copy the folder. Its `engines` folders are large, and can be left out |
| Measure some rows | `--only nms ResNet-18`. Finished rows are skipped, unless you add `--again` |
| Leave out slow peers | `--without ONNX reduce-overhead` |
| See each kernel's time | `--profile` writes `profiles.jsonl` |
| Time a first build again | Delete that model's folder under `caches/`, and add `--again` |
| Save time, given many cores | `--at-once` runs `torch.compile` on all the models side by side |
"""


def name_of(contender):
    return CONTENDERS.get(contender, [contender])[0]


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]) + "\n"


def by_contender(rows, cell):
    """A header and rows, with `cell(facts)` under each contender."""
    columns = list(dict.fromkeys(c for row in rows for c, facts in row["contenders"].items() if cell(facts)))
    cells = [[row["name"], *(cell(row["contenders"].get(column, {})) for column in columns)] for row in rows]
    return ["", *map(name_of, columns)], cells


def times(rows, peers):
    header, cells = by_contender(
        rows, lambda facts: f"{facts['us']:.1f}" if "us" in facts else "failed" * ("failed" in facts)
    )
    for ours in dict.fromkeys(c for row in rows for c in row["contenders"] if c not in (*PEERS, *VARIANTS)):
        header.append(f"{name_of(ours)} against {name_of(peers[0]) if len(peers) == 1 else 'the fastest peer'}")
        for row, line in zip(rows, cells):
            try:
                line.append(f"**{speedup(row['contenders'], peers, ours):.2f}x**")
            except KeyError:
                line.append("")
    return table(header, cells)


def targets_table(rows):
    cells = []
    for target in TARGETS:
        ratios, verdict = judged(target, rows)
        span = " to ".join(dict.fromkeys(f"{end(ratios):.2f}x" for end in (min, max) if ratios))
        bound = f"at {'least' if target.is_least else 'most'} {target.bound}x"
        cells.append([target.work, target.against, bound, span, verdict])
    return table(["", "Against", "Target", "Measured", "Met"], cells)


def result(facts):
    return facts.get("check", "") + (f" (eager half: {facts['eager_half_error']:.2%})" if "error" in facts else "")


def megabytes(facts):
    return f"{(facts['scratch_bytes'] + facts['allocated_bytes']) / 1e6:.1f}" if "scratch_bytes" in facts else ""


def peak(step, facts):
    return " / ".join(f"{count / 1e6:.0f}" for count in facts.get(f"{step}_bytes", {}).values())


def seconds(facts):
    return ", ".join(f"{title} {each:.1f}" for title, each in facts.get("seconds", {}).items())


# The other tables: a title, what the cells mean, and the cell for a contender's facts.
DETAILS = [
    ("Results", "Operations are compared with eager, and whole models with eager in float32.", result),
    ("GPU memory", "An engine's scratch memory and a call's outputs, in MB. Weights are not counted.", megabytes),
    ("Peak memory to convert", "Host / GPU, in MB beyond the loaded float32 model.", partial(peak, "convert")),
    ("Peak memory to run", "Host / GPU, in MB beyond the loaded float32 model.", partial(peak, "run")),
    ("Conversion, in seconds", "The first conversion, the same again, and one with other weights.", seconds),
]


def bullets(lines):
    return "".join(f"- {line}\n" for line in lines)


def markdown(results):
    rows, (first_note, *notes) = measured(results), results["method"]
    parts = [INTRODUCTION.format(**results["machine"], first_note=first_note), "## Targets\n", targets_table(rows)]
    for section, (title, peers) in SECTIONS.items():
        if own := [row for row in rows if row["section"] == section]:
            parts += [f"## {title}\n", times(own, peers)]
    for title, meaning, cell in DETAILS:
        header, cells = by_contender([row for row in rows if row["section"] in ("head", "model")], cell)
        if cells := [line for line in cells if any(line[1:])]:
            parts += [f"## {title}\n", f"{meaning}\n", table(header, cells)]
    entries = [(row["name"], contender, facts) for row in rows for contender, facts in row["contenders"].items()]
    failures = [
        f"{name}, {name_of(contender)}, {kind}: {facts[kind].splitlines()[0]}"
        for name, contender, facts in entries
        for kind in ("failed", "failed again")
        if kind in facts
    ]
    if failures:
        parts += ["## Failures\n", bullets(failures)]
    legend = [cells for contender, cells in CONTENDERS.items() if any(contender == entry[1] for entry in entries)]
    return "\n".join([*parts, "## Method\n", table(["Contender", "Is"], legend), bullets(CLOCKS + notes), RUNNING])


def measured(results):
    """A run that was stopped has rows that it never came to."""
    return [row for row in results["workloads"] if any(row["contenders"].values())]


def chart(rows):
    rows = [row for row in rows if row["section"] in ("head", "topk", "nms", "model")]
    figure = Figure(figsize=(12, 2.2 * max(-(-len(rows) // 3), 1)), layout="constrained")
    for number, row in enumerate(rows, 1):
        axes = figure.add_subplot(-(-len(rows) // 3), 3, number)
        timed = sorted(((facts["us"], c) for c, facts in row["contenders"].items() if "us" in facts), reverse=True)
        colours = ["#b0b0b0" if c in PEERS else "#2166ac" for _, c in timed]
        axes.bar_label(axes.barh([name_of(c) for _, c in timed], [us for us, _ in timed], color=colours), fmt=" %.1f")
        axes.set_title(f"{SECTIONS[row['section']][0]}, in µs\n{row['name']}", fontsize=9, x=0.3)
        axes.set_xticks([])
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def write(results, folder=DOCS):
    (folder / "speed.md").write_text(markdown(results), encoding="utf-8")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torch2trt"}):  # the same file each time
        chart(measured(results)).savefig(folder / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="the one that compare.py was given")
    if folder := parser.parse_args().folder:
        if not (folder / RESULTS.name).is_file():
            parser.error(f"{folder} has no {RESULTS.name}. Run benchmarks/compare.py on a GPU.")
        shutil.copyfile(folder / RESULTS.name, RESULTS)
    write(json.loads(RESULTS.read_text()))
