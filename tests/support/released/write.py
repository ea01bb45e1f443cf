"""Writes this folder's files. Run it from here, with the released package, commit 0043d75, first on the path.

`head.json` is the exception: `int8.convert_head("head.json")` writes it under torch 2.5.
"""

import contextlib
import glob
import linecache
import os
from unittest import mock

import torch

import int8
import torch2trt

SOURCE = """import torch.nn.functional as F
def model(x, at, *, gain):
    x.mul_(gain)
    return {"rows": F.interpolate(x, 7)[:, at], "label": x.argmax(1)}
"""


@contextlib.contextmanager
def calibrating(builder, config, batches, algorithm, cache):
    yield
    cache.write(int8.TABLE)


if __name__ == "__main__":
    linecache.cache["model.py"] = len(SOURCE), None, SOURCE.splitlines(keepends=True), "model.py"
    exec(compile(SOURCE, "model.py", "exec"), scope := {})  # so that no file names this machine's folders
    module = torch2trt.torch2trt(
        scope["model"],
        {"x": torch.rand(2, 3, 4), "at": torch.tensor([0, 2]), "gain": 2},
        min_shapes={"x": (1, 3, 4), "at": (2,), "gain": None},
        max_shapes={"x": (4, 3, 4), "at": (2,), "gain": None},
        plugins=False,
    )
    module.engine._data = b"ftrt stands for an engine"  # a real one is large, and for one TensorRT and GPU
    module.check_int64, module.note = False, "the user's"
    module.save("checkpoint.pth")
    module.export("export")
    torch.save(module, "module.pt")
    torch.save(torch2trt.TRTModule(input_names=["x"]), "empty_module.pt")
    torch.save(torch2trt.TensorBatchDataset([{"x": torch.arange(2.0)}, 3]), "dataset.pt")

    for name in [*glob.glob("ranges*.json"), *glob.glob("table*.json")]:
        os.remove(name)
    int8.convert("ranges.json", int8_calib_dataset=int8.IMAGE)
    int8.convert_script("ranges_of_a_script.json")
    int8.convert_stretched("ranges_of_a_stretch.json", int8_calib_dataset=int8.IMAGE * 2)
    int8.convert_reader("ranges_of_a_reader.json")
    int8.convert_crop("ranges_of_a_crop.json", int8_calib_dataset=int8.IMAGE)
    with contextlib.ExitStack() as stand_ins:  # TensorRT-RTX has no calibrator
        stand_ins.enter_context(mock.patch("torch2trt._tensorrt.has_calibrator", lambda: True))
        stand_ins.enter_context(mock.patch("torch2trt._tensorrt.version", lambda: int8.TENSORRT))
        stand_ins.enter_context(mock.patch("torch2trt._definition.calibrating", calibrating))
        int8.convert("table.json")
        int8.convert_padded("table_of_a_padding.json")
        int8.convert_quotients("table_of_quotients.json")
