"""The tests' builders hold the GPU only while they time kernels."""

import fcntl

import pytest

from support.turns import STARTS, taking_turns
from torch2trt import _trt, trt


@pytest.mark.parametrize(("runner", "is_held"), [("CaskConvolution", True), ("PointWiseV2", False), ("Myelin", False)])
def test_a_turn_lasts_for_one_runner(tmp_path, runner, is_held):
    def is_taken():
        with open(tmp_path / "turn") as other:
            try:
                return fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB) is not None
            except BlockingIOError:
                return True

    with taking_turns(tmp_path / "turn"):
        _trt.logger().log(trt.ILogger.VERBOSE, f"{STARTS}: PWN(layer #1) ({runner})")
        assert is_taken() == is_held
        _trt.logger().log(trt.ILogger.VERBOSE, "Fastest Tactic: 0x1 Time: 0.01")
        assert not is_taken()
