"""max_batch_size with a model that is written for one batch, which programs for NVIDIA's torch2trt get away with."""

import pytest
import torch
from torch import nn

import torch2trt
from support import Net, as_module, assert_matches_eager, assert_points_at, convert, floats, on_device, refusal, runner

pytestmark = pytest.mark.filterwarnings("error:max_batch_size")


def ignored():
    return pytest.warns(UserWarning, match="max_batch_size=4 has no effect")


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_the_engine_takes_the_samples_batch_alone(batch):
    with ignored() as caught:
        converted = assert_matches_eager(lambda x: x.view(batch, 2, 3) * 2, floats(batch, 6), max_batch_size=4)
    assert_points_at(str(caught.pop(UserWarning).message), "x.view(batch, 2, 3)")
    with pytest.raises(ValueError, match=rf"the engine takes float32\[{batch}, 6\]"):
        runner(converted)(on_device(floats(3, 6)))


@pytest.mark.parametrize("usual", [(3, 4), (1, 4)], ids=["eager fails first", "the trace fails first"])
def test_other_axes_stay_dynamic(usual):
    shapes = {"min_shapes": [(1, 2)], "opt_shapes": [usual], "max_shapes": [(1, 9)], "max_batch_size": 4}
    with ignored():
        assert_matches_eager(lambda x: x.view(1, x.shape[1]) * 2, floats(1, 5), also=[[floats(1, 9)]], **shapes)


def test_inputs_with_different_first_axes():
    with ignored():
        assert_matches_eager(
            lambda x, y, z: x.view(6) * y.view(3).sum() + z, *map(torch.rand, [(1, 6), 3, ()]), max_batch_size=4
        )


def test_calibration_items_are_joined_to_that_batch():
    model = Net(lambda x, conv: conv(x.view(2, 4, 4, 4)), conv=nn.Conv2d(4, 4, 1))
    data = floats(6, 64)
    with ignored():
        assert_matches_eager(model, data[:2], int8_mode=True, int8_calib_dataset=data, max_batch_size=4, tolerance=0.05)


def test_check_agrees_and_the_warning_names_the_caller():
    with ignored() as caught:
        assert torch2trt.check(as_module(lambda x: x.view(6) * 2), on_device([floats(1, 6)]), max_batch_size=4)
    assert caught.pop(UserWarning).filename == __file__


def test_diagnose_agrees():
    with ignored():
        found = torch2trt.diagnose(as_module(lambda x: x.view(6) * 2), on_device([floats(1, 6)]), max_batch_size=4)
    assert found


def test_a_model_that_takes_some_other_batch_is_refused():
    message = refusal(lambda x: x.view(2, -1, 5) * 2, floats(2, 5), max_batch_size=4)
    assert "fails in eager PyTorch on min_shapes, (1, 5)" in message


def test_a_model_that_takes_no_batch_fails_on_its_sample():
    assert "fails in eager PyTorch on the sample inputs" in refusal(lambda x: x.view(7), floats(1, 6), max_batch_size=4)


def test_a_range_that_was_spelled_out_is_never_narrowed():
    with pytest.raises(torch2trt.ConversionError, match="fails in eager PyTorch on max_shapes"):
        convert(lambda x: x.view(6) * 2, floats(1, 6), max_shapes=[(4, 6)])
