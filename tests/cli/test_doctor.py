"""`doctor`'s checks pass on a sound TensorRT, and notice an unsound one. With no GPU, the evaluator stands in."""

import pickle

import pytest
import torch

from support import HAS_GPU
from support.adding_in_half import adding_in_half
from torch2trt._build import probes
from torch2trt._cli import doctor, machine
from torch2trt._cli.doctor import checks, isolation
from torch2trt._cli.outcome import Exit

NAMES = [pytest.param(name, marks=[pytest.mark.gpu] * ("replay" in name)) for name in checks.by_name()]


@pytest.fixture(autouse=True)
def probed_on_the_evaluator(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(probes, "renew", lambda assumption: probes.holds(assumption, on_gpu=False))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.backend
def test_each_check_passes(name):
    passed, details = pickle.loads(pickle.dumps(checks.by_name()))[name]()
    assert passed, details


@pytest.mark.rtx
@pytest.mark.backend
def test_half_sums_are_found_and_cured():
    with adding_in_half():
        passed, details = checks.half_sums()
    assert passed and "adds in half" in details


@pytest.mark.rtx
@pytest.mark.backend
def test_half_sums_that_the_probe_misses_are_wrong(monkeypatch):
    monkeypatch.setattr(probes, "renew", lambda assumption: True)
    with adding_in_half():
        assert not checks.half_sums()[0]


@pytest.mark.rtx
@pytest.mark.parametrize("name", [name for name in checks.by_name() if "replay" not in name and "error" not in name])
@pytest.mark.backend
def test_a_wrong_engine_fails_its_check(plant, name):
    plant(torch.ops.aten.convolution.default, lambda net, y: net.mul(y, 1.25))
    checks._in_half.cache_clear()
    try:
        assert not checks.by_name()[name]()[0]
    finally:
        checks._in_half.cache_clear()


@pytest.mark.backend
def test_a_call_that_is_let_through_fails_its_check():
    assert checks.refusal(1.0, ValueError) == (False, "An input with 1.0 raised no ValueError.")


def test_a_check_that_fails_sets_the_exit_code(monkeypatch):
    def results(given):
        return (("wrong" if trial is checks.half_sums else "ok", "") for trial in given)

    parts = {**machine.described()[0], "gpu": "a GPU"}
    monkeypatch.setattr(machine, "described", lambda: (parts, []))
    monkeypatch.setattr(isolation, "results", results)
    text, facts, code = doctor.run(None)
    assert code == Exit.MISMATCH
    assert [result["name"] for result in facts["checks"]] == list(checks.by_name())
    assert "WRONG  half sums" in text
