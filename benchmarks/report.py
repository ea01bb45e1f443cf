"""Writes docs/results/speed.md and its chart from results.json."""

import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from workloads import COMPILED

RESULTS = Path(__file__).resolve().with_name("results.json")
DOCS = RESULTS.parents[1] / "docs" / "results"
NAMES = {
    "engine": "engine alone",
    "no plugins": "plugins=False",
    "upstream": "NVIDIA's torch2trt",
    "ONNX": "ONNX route",
}
# For each section, its title, and whose time is set against the fastest of which peers.
SECTIONS = {
    "head": (
        "Bilinear + argmax, half",
        {"engine": ["torch.compile"], "torch2trt": ["torch.compile"], "no plugins": ["bare layers"]},
    ),
    "topk": ("topk, float32", {"torch2trt": ["eager", "bare layers"], "no plugins": ["bare layers"]}),
    "model": ("Whole models, half", {"torch2trt": ["ONNX", "upstream", *COMPILED]}),
    "call": ("The cost of a call", {"torch2trt": ["upstream"]}),
    "other": ("Other shapes and forms", {"torch2trt": ["eager"]}),
}
INTRODUCTION = """\
<!-- Written by benchmarks/report.py from benchmarks/results.json. -->
# Speed

These figures are from one {gpu} with TensorRT {tensorrt} and torch {torch}. Times are medians in
microseconds. A bold figure says how many times as fast torch2trt is. [The method](#method) is at the end.

![Times beside each peer](speed.svg)
"""
METHOD = """\
## Method

```sh
python benchmarks/compare.py --upstream <a checkout of NVIDIA's torch2trt>
```

The command checks each contender's result, times them in turns, and writes this page. It needs the plugins,
torchvision, onnx and matplotlib, and about 20 minutes.

| Contender | Is |
| --- | --- |
| torch2trt | A call of the converted module, with the [plugins](../reference/plugins.md) |
| engine alone | Its engine with nothing around it, which gives TensorRT 8's int32 labels |
| bare layers | TensorRT's own layers, with their faults |
| torch.compile | For a whole model, the bare replay of one CUDA graph, with a channels-last input already in place |
| reduce-overhead | That mode of `torch.compile`, called as usual |

- Operations are timed on the GPU, under a CUDA graph of 20 calls.
- Whole models are timed on the host, as one call and a synchronise.
- Models in half precision are `.half()` models, so no sums are [widened](../reference/precision.md#widened-sums).
- Each row is timed within one run, but rows may come from different runs.
- The runs used `--cache` and `--at-once`. So the two TensorRT peers reused kernel timings, ours among them, from the
  same kind of GPU. Builds ran side by side, which can double a first conversion.

[What has run where](tested.md#on-a-gpu) says what these engines lack.
"""


def speedup(contenders, ours, peers):
    """Over the fastest of the peers that ran, or None."""
    times = [contenders[peer]["us"] for peer in peers if "us" in contenders.get(peer, {})]
    return min(times) / contenders[ours]["us"] if times and "us" in contenders.get(ours, {}) else None


def name_of(contender):
    return NAMES.get(contender, contender)


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]) + "\n"


def by_contender(rows, cell):
    """A header and rows, with `cell(facts)` under each contender."""
    columns = list(dict.fromkeys(c for row in rows for c, facts in row["contenders"].items() if cell(facts)))
    cells = [[row["name"], *(cell(row["contenders"].get(column, {})) for column in columns)] for row in rows]
    return ["", *map(name_of, columns)], cells


def times(rows, ratios):
    header, cells = by_contender(rows, lambda facts: f"{facts['us']:.1f}" if "us" in facts else "failed" * bool(facts))
    for ours, peers in ratios.items():
        peer = name_of(peers[0]) if len(peers) == 1 else "the fastest peer"
        header.append(f"{name_of(ours)} against {peer}")
        for row, line in zip(rows, cells):
            ratio = speedup(row["contenders"], ours, peers)
            line.append(f"**{ratio:.2f}x**" if ratio else "")
    return table(header, cells)


def megabytes(facts):
    return f"{(facts.get('scratch_bytes', 0) + facts['allocated_bytes']) / 1e6:.1f}" if "scratch_bytes" in facts else ""


def markdown(results):
    rows, parts = results["workloads"], [INTRODUCTION.format(**results["machine"])]
    for section, (title, ratios) in SECTIONS.items():
        if own := [row for row in rows if row["section"] == section]:
            parts += [f"## {title}\n", times(own, ratios)]
    masks = [row for row in rows if row["section"] in ("head", "model")]
    parts += ["## Results\n", table(*by_contender(masks, lambda facts: facts.get("check", "")))]
    parts += ["## GPU memory\n", "An engine's scratch memory and a call's outputs, in MB. Weights are not counted.\n"]
    parts.append(table(*by_contender(masks, megabytes)))
    if timed := {row["name"]: s for row in rows if (s := row["contenders"].get("torch2trt", {}).get("seconds"))}:
        cells = [[name, *(f"{seconds:.1f}" for seconds in each.values())] for name, each in timed.items()]
        parts += ["## Conversion, in seconds\n", table(["", *next(iter(timed.values()))], cells)]
    entries = ((row["name"], contender, facts) for row in rows for contender, facts in row["contenders"].items())
    if failures := [f"- {name}, {name_of(c)}: {facts['failed']}\n" for name, c, facts in entries if "failed" in facts]:
        parts += ["## Failures\n", "".join(failures)]
    return "\n".join([*parts, METHOD])


def chart(rows):
    rows = [row for row in rows if row["section"] in ("head", "topk", "model")]
    figure = Figure(figsize=(12, 2.2 * max(-(-len(rows) // 3), 1)), layout="constrained")
    for number, row in enumerate(rows, 1):
        axes = figure.add_subplot(-(-len(rows) // 3), 3, number)
        timed = sorted(((facts["us"], c) for c, facts in row["contenders"].items() if "us" in facts), reverse=True)
        colours = ["#2166ac" if c in ("torch2trt", "engine", "no plugins") else "#b0b0b0" for _, c in timed]
        axes.bar_label(axes.barh([name_of(c) for _, c in timed], [us for us, _ in timed], color=colours), fmt=" %.1f")
        axes.set_title(f"{SECTIONS[row['section']][0]}, in µs\n{row['name']}", fontsize=9, x=0.3)
        axes.set_xticks([])
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def write(results, folder=DOCS):
    (folder / "speed.md").write_text(markdown(results), encoding="utf-8")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torch2trt"}):  # the same file each time
        chart(results["workloads"]).savefig(folder / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    if not RESULTS.exists():
        raise SystemExit(f"There is no {RESULTS}. Run benchmarks/compare.py on a GPU.")
    write(json.loads(RESULTS.read_text()))
