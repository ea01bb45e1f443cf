"""The benchmark's driver and report, with made-up times."""

import os
import sys

import pytest

pytest.importorskip("matplotlib")
import compare
import report

HEAD, MODEL = "21x64x128 to 512x1024", "ResNet-18 + topk, 1x3x224x224"
WORKER = """
import json, sys, time
ready = set()
for line in sys.stdin:
    command, name, contender = json.loads(line)
    if command == "prepare":
        time.sleep(60 * (contender == "no plugins"))
        if contender == "ONNX":
            sys.exit()
        ready.add((name, contender))
    us = {"engine": 5, "torch2trt": 10, "torch.compile": 20}.get(contender, 40)
    is_ready = (name, contender) in ready
    replies = {"prepare": {"check": "equal"}, "is_ready": is_ready, "time": [us] if is_ready else {"failed": "lost"}}
    print(json.dumps(replies[command]), flush=True)
"""


@pytest.fixture(scope="module")
def rows():
    worker = compare.Worker([sys.executable, "-c", WORKER], os.environ, patience=5)
    yield list(compare.measure(lambda name, contender: None if contender == "upstream" else worker, [HEAD, MODEL]))
    worker.stop()


def test_a_contender_that_hangs_or_dies_costs_only_its_own_cell(rows):
    head, model = ({c: facts.get("us") or facts["failed"] for c, facts in row["contenders"].items()} for row in rows)
    common = {"torch2trt": 10, "torch.compile": 20, "eager": 40}
    assert head == {**common, "engine": 5, "no plugins": "no reply in 5 s", "bare layers": 40}
    assert model == {**common, "ONNX": "the process ended", "reduce-overhead": 40}


def test_the_report_has_the_ratios_and_the_failures(rows, tmp_path):
    report.write({"machine": {"gpu": "GPU", "tensorrt": "8.5", "torch": "2.1"}, "workloads": rows}, tmp_path)
    page = (tmp_path / "speed.md").read_text()
    assert f"| {HEAD} | 5.0 | 10.0 | 20.0 | failed | 40.0 | 40.0 | **4.00x** | **2.00x** |  |" in page
    assert f"- {MODEL}, ONNX route: the process ended" in page
    assert MODEL in (tmp_path / "speed.svg").read_text()
