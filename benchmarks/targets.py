"""What torch2trt aims for, and whether a run's rows reach it."""

from functools import partial
from typing import NamedTuple

from workloads import BUILT_PEERS, COMPILED, WORKLOADS

MODEL_PEERS = (*BUILT_PEERS, *COMPILED)
MOST_ERROR = 2


class Target(NamedTuple):
    work: str
    against: str
    names: list  # of its rows
    ratio: object  # takes a row's contenders, and raises KeyError where a figure is missing
    bound: float
    is_least: bool = True
    peers: tuple = ()  # if one of these is missing, the others' ratio proves nothing

    def is_met(self, ratio):
        return ratio >= self.bound if self.is_least else ratio <= self.bound


def speedup(contenders, peers, ours="torch2trt"):
    """Over the fastest of the peers that ran."""
    times = [contenders[peer]["us"] for peer in peers if "us" in contenders.get(peer, {})]
    if not times:
        raise KeyError(peers)
    return min(times) / contenders[ours]["us"]


def error_ratio(contenders):
    ours, eagers = contenders["torch2trt"]["error"], contenders["torch2trt"]["eager_half_error"]
    return ours / eagers if eagers else float("inf") if ours else 0.0


def beside_onnx(fact, part, contenders):
    return contenders["torch2trt"][fact][part] / contenders["ONNX"][fact][part]


def rebuild_speedup(contenders):
    return contenders["torch2trt"]["seconds"]["first"] / contenders["torch2trt"]["seconds"]["other weights"]


def rows_of(start):
    """A section's, or the one with that name."""
    return [name for name, workload in WORKLOADS.items() if workload.section == start or name.startswith(start)]


def faster(work, start, against, peers, bound, ours="torch2trt"):
    return Target(work, against, rows_of(start), partial(speedup, peers=peers, ours=ours), bound, peers=peers)


MODEL_SPEEDUPS = {
    "LR-ASPP": 2,
    "YOLOv8n": 1.5,
    **dict.fromkeys(["DeepLabV3", "SegFormer-B0", "U-Net"], 1.25),
    **dict.fromkeys(["ResNet-18", "ViT-S/16", "BERT-base"], 1.1),
}
TARGETS = [
    faster("Speed of bilinear + argmax", "head", "torch.compile", ("torch.compile",), 3.5),
    faster("The same with plugins=False", "head", "eager", ("eager",), 1, "no plugins"),
    faster("Speed of other shapes and forms", "other", "eager", ("eager",), 1.3),
    faster("Speed of NMS", "nms", "torchvision", ("eager",), 3),
    *(
        faster(f"Speed of {name}", name, "the fastest peer", MODEL_PEERS, bound)
        for name, bound in MODEL_SPEEDUPS.items()
    ),
    Target(
        "Time of ResNet-18 beside an idle thread",
        "itself, alone",
        rows_of("ResNet-18"),
        partial(speedup, peers=("beside a thread",)),
        1.05,
        False,
    ),
    Target(
        "Time of each first build",
        "the ONNX route",
        rows_of("model"),
        partial(beside_onnx, "seconds", "first"),
        1.25,
        False,
    ),
    Target(
        "Peak host memory to convert BERT-base",
        "the ONNX route",
        rows_of("BERT-base"),
        partial(beside_onnx, "convert_bytes", "host"),
        1,
        False,
    ),
    Target("Speed of converting with other weights", "the first build", rows_of("model"), rebuild_speedup, 4),
    Target("Each model's error", "eager half's", rows_of("model"), error_ratio, MOST_ERROR, False),
]


def judged(target, rows):
    """The ratios that were measured, and the verdict."""
    found, ratios, missed, unproven = {row["name"]: row["contenders"] for row in rows}, [], [], []
    for name in target.names:
        contenders = found.get(name, {})
        ours = contenders.get("torch2trt", {})
        try:
            ratio = target.ratio(contenders)
        except KeyError:
            (missed if "failed" in ours else unproven).append(name)
            continue
        ratios.append(ratio)
        is_inaccurate = target.peers and "error" in ours and error_ratio(contenders) > MOST_ERROR
        if is_inaccurate or not target.is_met(ratio):
            missed.append(name)
        elif not all("us" in contenders.get(peer, {}) for peer in target.peers):
            unproven.append(name)
    if missed:
        return ratios, "**no**" + f", in {len(missed)} of {len(target.names)}" * (len(target.names) > 1)
    if not ratios:
        return ratios, "not measured"
    return ratios, "so far, but figures are missing" if unproven else "yes"
