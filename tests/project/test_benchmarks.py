"""The benchmark's checks, on small inputs, and its driver and report, with made-up figures."""

import copy
import json
import os
import sys

import pytest
import torch

pytest.importorskip("matplotlib")
pytest.importorskip("torchvision")
import compare
import contenders
import models
import report
import targets
import workloads
from support import runner
from torch2trt import _trt
from workloads import WORKLOADS
from zoo import FastHalfProducts

HEAD, MODEL = "21x64x128 to 512x1024", "ResNet-18 + topk, 1x3x224x224"
MACHINE = {"gpu": "GPU", "tensorrt": "8.5", "torch": "2.1"}
SMALL = {
    "labels": workloads.head((1, 3, 4, 4), (16, 16)),
    "topk": lambda: workloads.topk((2, 50), 5),
    "values": lambda: workloads.values_op(torch.nn.ReLU(), (1, 8)),
    "nms": lambda: workloads.nms(50, 3),
    "ResNet-18": lambda: models.resnet((32, 32)),
    "U-Net": lambda: models.unet((32, 32)),
    "ViT": lambda: pytest.importorskip("timm") and models.vit((32, 32)),
    "detections": lambda: models.whole(
        models.Model(torch.nn.Identity(), models.candidates, models.suppressed),
        [[torch.cat([200 * torch.rand(1, 4, 60), torch.rand(1, 3, 60)], 1)]],
        models.unmatched_detections,
    ),
}
# It hangs as "no plugins", dies as "ONNX" if asked to, and takes 50 MB for a moment while it converts.
WORKER = """
import json, pathlib, sys, time
ready, cache = set(), pathlib.Path(sys.argv[1])
for line in sys.stdin:
    command, name, contender = json.loads(line)
    seconds = 2 if cache.exists() else 20
    if command == "convert":
        time.sleep(60 * (contender == "no plugins"))
        if contender in sys.argv[2:]:
            sys.exit()
        if contender == "torch2trt":
            cache.mkdir(exist_ok=True)
            taken = b"x" * 50_000_000
            time.sleep(0.2)
            del taken
        ready.add((name, contender))
    us = {"engine": 5, "torch2trt": 10, "torch.compile": 20}.get(contender, 40)
    replies = {
        "convert": {"seconds": seconds},
        "check": {"check": "equal"},
        "clock": {"times": [us]} if (name, contender) in ready else {"failed": "lost"},
        "convert_again": {"again": 1, "other weights": 4},
    }
    print(json.dumps(replies.get(command, {})), flush=True)
"""


@pytest.fixture(params=SMALL)
def instance(request):
    with torch.no_grad(), FastHalfProducts():
        return SMALL[request.param]()


@torch.no_grad()
def test_a_check_accepts_eagers_result_and_rejects_a_spoiled_one(instance):
    def spoiled(result):
        return result + 1 + result.abs().max() if torch.is_tensor(result) else (spoiled(result[0]), *result[1:])

    results = [instance.model(*inputs) for inputs in instance.examples]
    assert instance.check("eager", results).get("error", 0) == 0
    for contender in ("torch2trt", "ONNX"):
        with pytest.raises(AssertionError):
            instance.check(contender, [*results[:-1], spoiled(results[-1])])


def test_nan_in_a_later_example_is_rejected():
    instance = models.whole(models.Model(torch.nn.Identity()), [[torch.randn(1, 1, 2, 2)]] * 2, models.values_error)
    (x,) = instance.examples[0]
    with pytest.raises(AssertionError, match="nan"):
        instance.check("ONNX", [x, x * torch.nan])


@torch.no_grad()
@pytest.mark.parametrize("instance", ["labels", "nms"], indirect=True)
def test_the_default_call_passes_the_check(instance):
    assert instance.check("torch2trt", [runner(contenders.default_call(instance))(*instance.examples[0])])


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("instance", ["detections"], indirect=True)
def test_the_onnx_route_takes_a_detector_up_to_its_threshold(instance):
    pytest.importorskip("onnx")
    trt = _trt.library()
    builder = trt.Builder(_trt.logger())
    instance.examples = [(x.half(),) for (x,) in instance.examples]
    network, _parser = contenders.parsed(instance, trt, builder, _trt.logger())
    outputs = contenders.onnx_ports(instance)[1]
    assert [tuple(network.get_output(number).shape) for number in range(3)] == [(60, 4), (60,), (60,)]
    assert [*outputs.values()] == [torch.float32, torch.float32, torch.int64]


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Gives the rows as they were last saved."""
    monkeypatch.setattr(compare, "gpu_bytes_in_use", lambda: 0)

    def measure(names, rows=(), dying=(), saves=100, at_once=False):
        rows, saved, workers = copy.deepcopy([*rows]), [], {}

        def worker_for(name, contender):
            cache = tmp_path / ("ONNX" if "ONNX" in contender else "ours")
            worker = compare.Worker([sys.executable, "-c", WORKER, str(cache), *dying], os.environ, 3, cache)
            return None if contender == "upstream" else workers.setdefault(cache, worker)

        def save():
            saved.append(copy.deepcopy(rows))
            if len(saved) == saves:
                raise SystemExit

        try:
            compare.measure(worker_for, names, rows, save, at_once)
        except SystemExit:
            assert len(saved) == saves
        finally:
            for worker in workers.values():
                worker.stop()
        return saved[-1]

    return measure


def test_a_contender_that_hangs_or_dies_costs_only_its_own_cells(measure):
    rows = measure([HEAD, MODEL], dying=["ONNX"], at_once=True)
    head, model = ({c: facts.get("us") or facts["failed"] for c, facts in row["contenders"].items()} for row in rows)
    common = {"torch2trt": 10, "torch.compile": 20, "eager": 40}
    assert head == {**common, "engine": 5, "no plugins": "no reply in 3 s", "bare layers": 40}
    timed = dict.fromkeys(["unchecked", "beside a thread", "reduce-overhead"], 40)
    assert model == {**common, **timed, "ONNX": "the process ended", "ONNX graph": "ONNX failed"}


def test_a_stopped_run_keeps_its_first_build_and_the_memory_that_took(measure, tmp_path):
    (tmp_path / "ours").mkdir()  # as a build that was stopped leaves it
    (stopped,) = measure([MODEL], saves=1)
    before = stopped["contenders"]["torch2trt"]
    assert not stopped["is_finished"] and before["seconds"] == {"first": 20} and before["convert_bytes"]["host"] > 45e6
    (row,) = measure([MODEL], [stopped])
    ours = row["contenders"]["torch2trt"]
    assert row["is_finished"] and ours["us"] == 10 and ours["convert_bytes"] == before["convert_bytes"]
    assert ours["seconds"] == {"first": 20, "again": 1, "other weights": 4}


@pytest.fixture
def rows():
    """Every row, with figures that meet every target."""

    def facts(section, contender):
        is_ours, memory = contender not in workloads.PEERS, {"host": 3e8, "gpu": 2e8}
        built = {"seconds": {"first": 20, "other weights": 4}, "convert_bytes": memory, "run_bytes": memory}
        errors = {"check": "1.00% of labels differ", "error": 0.01, "eager_half_error": 0.02}
        return {"us": 10 if is_ours else 40, **({**built, **errors} if section == "model" else {})}

    return [
        {"name": name, "section": w.section, "contenders": {c: facts(w.section, c) for c in w.contenders}}
        for name, w in WORKLOADS.items()
    ]


def unmet(rows):
    verdicts = {target.work: targets.judged(target, rows)[1] for target in targets.TARGETS}
    return {work: verdict for work, verdict in verdicts.items() if verdict != "yes"}


@pytest.mark.parametrize(
    ("name", "contender", "changes", "verdicts"),
    [
        (HEAD, "torch2trt", {"us": 12}, {"Speed of bilinear + argmax": "**no**, in 1 of 3"}),
        (HEAD, "no plugins", {"us": 41}, {"The same with plugins=False": "**no**, in 1 of 3"}),
        ("1,000 boxes", "torch2trt", None, {"Speed of NMS": "**no**, in 1 of 2"}),
        ("LR-ASPP", "ONNX graph", {"us": 19}, {"Speed of LR-ASPP": "**no**"}),
        ("YOLO", "upstream", None, {"Speed of YOLOv8n": "so far, but figures are missing"}),
        (MODEL, "beside a thread", {"us": 11}, {"Time of ResNet-18 beside an idle thread": "**no**"}),
        ("ViT", "ONNX", {"seconds": {"first": 15}}, {"Time of each first build": "**no**, in 1 of 8"}),
        ("BERT", "ONNX", {"convert_bytes": {"host": 2e8}}, {"Peak host memory to convert BERT-base": "**no**"}),
        (
            "U-Net",
            "torch2trt",
            {"seconds": {"first": 20, "other weights": 6}},
            {"Speed of converting with other weights": "**no**, in 1 of 8"},
        ),
        (
            "U-Net",
            "torch2trt",
            {"error": 0.05},
            {"Speed of U-Net": "**no**", "Each model's error": "**no**, in 1 of 8"},
        ),
    ],
)
def test_one_figure_decides_its_own_targets(rows, name, contender, changes, verdicts):
    row = next(row["contenders"] for row in rows if row["name"].startswith(name))
    row[contender] = {**row[contender], **changes} if changes else {"failed": "why"}
    assert unmet(rows) == verdicts


def test_no_target_is_met_without_figures():
    assert [*unmet([]).values()] == ["not measured"] * len(targets.TARGETS)


def test_the_report_has_the_targets_the_ratios_and_the_failures(rows, tmp_path):
    rows[0]["contenders"]["bare layers"] = {"failed": "the process ended"}
    rows[-1]["contenders"] = {contender: {} for contender in rows[-1]["contenders"]}  # the run never came to it
    report.write({"machine": MACHINE, "method": compare.METHOD, "workloads": rows}, tmp_path)
    page = (tmp_path / "speed.md").read_text("utf-8")
    assert "| Speed of NMS | torchvision | at least 3x | 4.00x | yes |" in page
    assert "| Speed of LR-ASPP | the fastest peer | at least 2x |  | not measured |" in page
    assert f"| {HEAD} | 10.0 | 10.0 | 40.0 | 10.0 | failed | 40.0 | **4.00x** | **4.00x** |" in page
    assert f"- {HEAD}, bare layers, failed: the process ended" in page
    assert f"| {MODEL} | 300 / 200 |" in page and "1.00% of labels differ (eager half: 2.00%)" in page
    assert MODEL in (tmp_path / "speed.svg").read_text("utf-8")


def test_the_page_is_what_its_figures_give():
    assert (report.DOCS / "speed.md").read_text("utf-8") == report.markdown(json.loads(report.RESULTS.read_text()))
