"""`torch2trt refit`."""

from __future__ import annotations

import argparse

from .._tools.refit import refit
from . import convert, machine, models, output, samples, saved
from .outcome import Failure, Outcome


def run(options: argparse.Namespace) -> Outcome:
    file = saved.read(options.file)
    if not (file.engine.recipe and file.engine.signature):
        raise Failure(f"{file.path} is not refittable. It takes a checkpoint from convert --refittable -o name.pth.")
    path, kind = output.prepared(options)
    signature = file.engine.signature.without_state()
    serving = convert.serving(options, lambda: signature.inputs)
    if file.engine.target:
        convert.need_builder(file.engine.target)
    else:
        machine.need_gpu("Refitting the engine")
        file.load()
    inputs = samples.for_refit(options, signature)
    model, module = models.load(options), file.module()
    with convert.exit_codes():
        refit(model, module, inputs, verify=options.verify)
    return convert.written(module, path, kind, serving, options)
