"""Runs PyTorch's samples of every operation for five to ten minutes, and writes docs/reference/torch-functions.md."""

import argparse
import functools
import multiprocessing
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import torch2trt
from support import DEVICE, HAS_GPU, assert_ranks_like_eager, assert_same, convert, runner
from torch2trt._base.trees import leaves, map_leaves, replace_leaves

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "torch-functions.md"
DTYPES = (torch.float32, torch.int64, torch.bool)
SAMPLES_PER_ENGINE = 12
TOLERANCE = 1e-4
# These have no one right answer, or cannot run on this device.
LEFT_OUT = ("empty", "new_empty", "jiterator", "resize_", "sparse", "to_sparse", "torch.ops", "hash_tensor")
# These have hundreds of samples, each of which takes a sort or a scan, so a seeded slice stands for them.
SLICED = {"unique": 96, "unique_consecutive": 96}
# In a model their other operands are weights, which take another route than computed ones.
WITH_WEIGHTS = re.compile("conv|linear$|_norm$|prelu|embedding$")


@dataclass
class Outcome:
    matched: int = 0
    refusals: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)  # wrong values and crashes


@functools.lru_cache(maxsize=None)
def op_infos():
    with mock.patch.object(torch.backends, "disable_global_flags"):  # or later tests could not set TF32's
        from torch.testing._internal.common_methods_invocations import op_db  # slow, so only where it is needed

    named = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
    return {name: op for name, op in named.items() if not name.startswith(LEFT_OUT)}


def samples_of(op, dtypes=DTYPES):
    """`op.sample_inputs` searches the stack and seeds again for each, which takes longer than converting them."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    dtypes = [dtype for dtype in dtypes if dtype in op.dtypesIfCUDA and dtype in op.supported_dtypes(DEVICE)]
    return [(s.input, s.args, s.kwargs) for dtype in dtypes for s in op.sample_inputs_func(op, DEVICE, dtype, False)]


def assert_like_eager(name, sample, got, want, tolerance):
    x, args, kwargs = sample
    if name in ("kthvalue", "median", "nanmedian") and isinstance(want, tuple):  # any of equal values may be named
        dim = kwargs.get("dim", (*args, -1)[name == "kthvalue"])
        assert_same(got.values, want.values, 0)
        kept = [y.unsqueeze(dim) if y.ndim < x.ndim else y for y in (got.indices, want.values)]
        return assert_ranks_like_eager(x, dim, *kept)
    if name not in ("topk", "sort", "argsort") or kwargs.get("stable"):
        return assert_same(got, want, tolerance)
    dim = kwargs.get("dim", (*args, -1, -1)[name == "topk"])
    if name == "argsort":
        return assert_ranks_like_eager(x, dim, got, x.gather(dim, want))
    assert_same(got.values, want.values, 0)
    return assert_ranks_like_eager(x, dim, got.indices, want.values)


@dataclass
class Call:
    function: object
    sample: tuple
    inputs: list  # the sample's other tensors are constants
    want: object = None
    inputs_after: object = None

    def __call__(self, tensors):
        own = leaves(torch.Tensor, self.sample)
        x, args, kwargs = replace_leaves(torch.Tensor, [*tensors, *own[len(tensors) :]], self.sample)
        return self.function(x, *args, **kwargs)


def calls_of(name, samples):
    """Those that have a tensor to give, and that eager accepts."""
    for sample in samples:
        sample = map_leaves(torch.Tensor, lambda x: x.detach().clone(), sample)  # some share statistics
        tensors = leaves(torch.Tensor, sample)
        has_weights = WITH_WEIGHTS.search(name) and len(tensors) > 1
        for inputs in (tensors, tensors[:1])[: 1 + bool(has_weights)]:
            call = Call(op_infos()[name].op, sample, inputs)
            try:
                call.inputs_after = [x.clone() for x in inputs]
                call.want = call(call.inputs_after)
            except Exception:
                continue
            if inputs:
                yield call


def converted_together(calls):
    """On each input's values in another order, so that nothing frozen can pass."""
    samples = [[x.flatten().flip(0).reshape(x.shape) for x in call.inputs] for call in calls]
    return runner(convert(lambda *groups: [call(group) for call, group in zip(calls, groups)], *samples))


def reason_for(error):
    lines = str(error).splitlines()
    line = lines[2] if isinstance(error, torch2trt.UnsupportedOpError) else lines[0]
    line = re.sub(r"(?<=\w)\((\w+\[[^]]*\](, )?)*\)", "", line.strip())  # the operands
    return re.sub(
        r"result\[0\]|input_\d+", "tensor", re.sub(r" on (the sample|a second).*| in \S+ line \d+:", ".", line)
    )


def try_calls(name, calls, tolerance, outcome):
    try:
        given = [[x.clone() for x in call.inputs] for call in calls]
        results = converted_together(calls)(*given)
    except Exception as error:
        is_refusal = isinstance(error, torch2trt.ConversionError) and not isinstance(error, torch2trt.BuildError)
        if len(calls) > 1:
            for call in calls:
                try_calls(name, [call], tolerance, outcome)
        elif is_refusal or (isinstance(error, (TypeError, ValueError)) and "nput" in str(error)[:20]):
            outcome.refusals[reason_for(error)] += 1
        elif "divided by 0" in str(error) and HAS_GPU:  # on the CPU, eager refuses these samples itself
            outcome.refusals["The call fails where an integer is divided by 0."] += 1
        elif isinstance(error, OverflowError) and "float32 was found" in str(error):
            outcome.refusals["The call raises OverflowError where float32 is not enough for float64."] += 1
        elif isinstance(error, OverflowError):
            outcome.refusals["The call raises OverflowError, as this TensorRT has no int64."] += 1
        else:
            outcome.faults.append(f"{type(error).__name__}: {error}\non {calls[0].sample}")
        return
    for call, got, inputs in zip(calls, results, given):
        try:
            assert_like_eager(name, call.sample, got, call.want, tolerance)
            assert_same(inputs, call.inputs_after, tolerance)
            outcome.matched += 1
        except AssertionError as difference:
            outcome.faults.append(f"{difference}\non {call.sample}")


def outcome_of(name, most=None, dtypes=DTYPES, tolerance=TOLERANCE):
    """Tries every sample, or a seeded slice of `most`. It gives up if the first two batches are refused."""
    outcome = Outcome()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = samples_of(op_infos()[name], dtypes)
        samples = random.Random(0).sample(samples, min(most or SLICED.get(name, len(samples)), len(samples)))
        calls = list(calls_of(name, samples))
        for start in range(0, len(calls), SAMPLES_PER_ENGINE):
            try_calls(name, calls[start : start + SAMPLES_PER_ENGINE], tolerance, outcome)
            if start and not outcome.matched:
                break
    return outcome


def claimed():
    """The entries that the page says match on every sample."""
    return re.findall(r"`([^`]+)`", PAGE.read_text().split("\n## ")[1])


def is_as_the_page_was_made():
    return f"torch {torch.__version__}," in PAGE.read_text() and not HAS_GPU


def page(outcomes):
    whole = [name for name, o in outcomes.items() if o.matched and not o.refusals and not o.faults]
    partly = {name: o for name, o in outcomes.items() if o.matched and o.refusals}
    by_reason = {}
    for name, outcome in outcomes.items():
        if outcome.refusals and not outcome.matched:
            reason = re.sub(r"^\S+ (has|draws|computes) ", r"It \1 ", outcome.refusals.most_common(1)[0][0])
            by_reason.setdefault(reason, []).append(f"`{name}`")
    where = (
        f"run on one {torch.cuda.get_device_name()}" if HAS_GPU else "computed by the reference evaluator, with no GPU"
    )
    return "\n".join(
        [
            "# Torch's functions\n",
            "PyTorch tests its functions on sample inputs, called OpInfo. This page says which of those convert.\n",
            f"`python tests/opinfo.py` writes it, from the samples of torch {torch.__version__}, in float32,",
            f"int64 and bool. Each was built with {torch2trt._trt.version()} and {where}.",
            f"Floats match within {TOLERANCE:g}, absolute plus relative, and the rest exactly.",
            f"{sum(o.matched for o in outcomes.values()):,} samples match, and "
            f"{sum(len(o.faults) for o in outcomes.values())} give a wrong value or crash.",
            "Entries that take no tensor, or give uninitialised or sparse ones, are left out.",
            f"Of {' and '.join(SLICED)}, a seeded slice of the samples was run.\n",
            f"## {len(whole)} entries match on every sample\n",
            ", ".join(f"`{name}`" for name in whole) + "\n",
            f"## {len(partly)} match on some, and refuse the others\n",
            "| Entry | Match | Refused | Why |\n|---|---|---|---|",
            *(
                f"| `{name}` | {o.matched} | {sum(o.refusals.values())} | {' '.join(sorted(o.refusals)[:3])} |"
                for name, o in partly.items()
            ),
            f"\n## {sum(map(len, by_reason.values()))} are refused\n",
            "| Why | Entries |\n|---|---|",
            *(f"| {reason} | {', '.join(names)} |" for reason, names in sorted(by_reason.items())),
            "",
        ]
    )


def start_worker():
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # eager is the oracle


def named_outcome(name, most):
    return name, outcome_of(name, most)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these entries, and leave the page alone")
    parser.add_argument("--most", type=int, help="samples of each entry, and leave the page alone")
    parser.add_argument("--jobs", type=int, default=2)
    options, outcomes = parser.parse_args(), {}
    with multiprocessing.get_context("spawn").Pool(options.jobs, start_worker) as pool:
        names = options.names or sorted(op_infos())
        for name, outcome in pool.imap(functools.partial(named_outcome, most=options.most), names):
            outcomes[name] = outcome
            print(
                f"{name}: {outcome.matched} match, {len(outcome.faults)} faults, {dict(outcome.refusals)}", flush=True
            )
            for fault in outcome.faults[:2]:
                print(f"    FAULT {' '.join(fault.split())[:600]}")
    if not (options.names or options.most):
        PAGE.write_text(page(outcomes))
    sys.exit(any(outcome.faults for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
