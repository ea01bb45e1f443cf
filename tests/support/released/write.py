"""Writes this folder's files. Run it from here, with the released package, commit 0043d75, first on the path."""

import linecache

import torch

import torch2trt

SOURCE = """import torch.nn.functional as F
def model(x, at, *, gain):
    x.mul_(gain)
    return {"rows": F.interpolate(x, 7)[:, at], "label": x.argmax(1)}
"""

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
