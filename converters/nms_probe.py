"""What the NMS plugin must get right on this machine before it is used."""

from __future__ import annotations

from typing import Iterator, Sequence, TypeVar

import torch

from torch2trt._build.probes import Probe
from torch2trt._trt.plugins import specification
from torch2trt._trt.plugins.settings import FLOAT_LABELS, INTEGER_LABELS, Nms

from ._vocabulary import Net, Tensor

T = TypeVar("T", Tensor, torch.Tensor)


def probe() -> Probe:
    def add_layers(net: Net, *inputs: Tensor) -> list[Tensor]:
        return [y for settings, (boxes, *rest) in _calls(inputs) for y in net.plugin(settings, boxes, others=rest)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        wanted = [y for settings, operands in _calls(inputs) for y in specification.survivors(settings, *operands)]
        return all(map(torch.equal, outputs, wanted))

    return Probe(add_layers, [_inputs(1300, 1111), _inputs(40, 0)], is_right)


def _calls(inputs: Sequence[T]) -> Iterator[tuple[Nms, list[T]]]:
    boxes, scores, float_labels, half_boxes, half_scores, labels, count = inputs
    yield Nms(False, 0.5, False), [boxes, scores]
    yield Nms(False, 0.3, False, FLOAT_LABELS, 0, True), [boxes, scores, float_labels, count]
    yield Nms(True, 0.5, True, INTEGER_LABELS, 5000, True), [half_boxes, half_scores, labels, count]


def _inputs(rows: int, count: int) -> list[torch.Tensor]:
    """Crowded boxes, with many equal scores and a NaN."""
    noise = torch.rand(rows, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    boxes = torch.cat([noise[:, :2] * 200, noise[:, :2] * 200 + noise[:, 2:4] * 60], 1)
    scores, labels = (noise[:, 4] * 99).round(), (noise[:, 5] * 5).int()
    scores[7] = torch.nan
    return [boxes, scores, labels.float(), boxes.half(), scores.half(), labels, labels.new_tensor([count])]
