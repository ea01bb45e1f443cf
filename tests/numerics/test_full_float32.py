"""Eager is the oracle in full float32, whatever torch's settings, and other threads never see those change."""

import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support import DEVICE, as_module, convert, on_device
from torch2trt import verify
from torch2trt._base.trees import leaves
from torch2trt._ir.ops import ATTENTION
from torch2trt._numerics.full_float32 import full_float32


def settings():
    return torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.settings, self.product_dtypes = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.settings.add(settings())
        if op.overloadpacket.__name__.endswith("mm"):
            self.product_dtypes.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


def products(dtype):
    torch.manual_seed(0)
    layers = nn.Conv2d(64, 64, 3), nn.ConvTranspose1d(64, 64, 3), nn.Linear(256, 256), nn.LSTM(256, 256)
    convolution, transposed, linear, lstm = (layer.to(DEVICE, dtype) for layer in layers)
    image, rows = (torch.randn(shape).to(DEVICE, dtype) for shape in [(2, 64, 32, 32), (4, 64, 256)])

    def results():
        attended = ATTENTION(rows, rows / 8, rows, None, False, None)
        added = rows[0, :, :64].clone().addmm_(rows[0], rows[1].t())
        return leaves(torch.Tensor, [convolution(image), transposed(rows), linear(rows), lstm(rows), attended, added])

    return results


def check_each_setting():
    model, x = as_module(nn.Sequential(nn.Conv2d(4, 4, 3), nn.Linear(6, 3))), on_device(torch.randn(1, 4, 8, 8))
    torch.backends.cudnn.allow_tf32 = True
    converted = convert(model, x)
    results, exact = products(torch.float32), products(torch.float64)()
    for setting in "highest", "high":
        torch.set_float32_matmul_precision(setting)
        with Watcher() as watcher, full_float32():
            found = results()
        assert watcher.product_dtypes == {torch.float32 if setting == "highest" else torch.float64}
        for got, want in zip(found, exact):
            assert got.dtype == torch.float32
            assert F.l1_loss(got.double(), want) < 1e-5 * want.abs().mean()  # TF32 gives 3e-4
        with watcher:
            assert verify(model, converted, [x])
        assert watcher.settings == {(True, setting)}


def test_nan_reaches_only_the_windows_that_hold_it():
    x, weight = on_device([torch.randn(1, 64, 32, 32), torch.randn(64, 64, 3, 3)])
    x[0, 0, 9, 9] = torch.nan
    with full_float32():
        assert F.conv2d(x, weight).isnan().sum() == 64 * 9


def test_eager_runs_in_full_float32_and_the_settings_never_change():
    """In a process of its own, since the imports of other tests freeze these settings."""
    code = "import test_full_float32; test_full_float32.check_each_setting()"
    path = [str(Path(__file__).parent), *sys.path]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; {code}"], check=True)
