"""`torch2trt check`."""

from __future__ import annotations

import argparse

from .._tools.check import rehearsed
from . import convert, models, settings
from .outcome import Exit, Failure, Outcome
from .wording import with_options


def run(options: argparse.Namespace) -> Outcome:
    arguments = settings.before_the_model(options)
    model = models.load(options)
    try:
        with convert.exit_codes():
            arguments.update(settings.for_devices(options, model))
            text, code = rehearsed(model, arguments.pop("inputs"), arguments), Exit.OK
    except Failure as failure:
        if failure.code != Exit.REFUSED:
            raise
        text, code = with_options(str(failure)), failure.code
    return Outcome(text, {"converts": code == Exit.OK, "text": text}, code)
