"""Chooses the tests for Python 3.8 and torch 2.1. What depends on neither is left to the main run."""

from collections import Counter

WHOLE = ("capture/", "converters/test_converters.py", "numerics/test_full_float32.py", "project/test_docs.py")
LEFT_OUT = (
    *(f"project/test_{name}.py" for name in ("models", "demo", "benchmarks")),
    *(f"converters/test_{name}.py" for name in ("resize_sweeps", "properties")),
    *(f"runtime/test_{name}.py" for name in ("cpp_example", "endurance")),
    "base/test_capacity.py",
    "plugins/test_kernels.py",
    "trt/test_layer_census.py",
    "rewrite/test_counts.py",  # it runs on torch 2.1 beside torchvision
)
EVERY = 8


def sampled(items, folder):
    """Outside `WHOLE`, each test runs on the first of every few of its cases. Gives those, and the others."""
    seen, kept, others = Counter(), [], []
    for item in items:
        name = item.path.relative_to(folder).as_posix()
        is_kept = name.startswith(WHOLE) or not seen[name, item.originalname] % EVERY
        (kept if is_kept else others).append(item)
        seen[name, item.originalname] += 1
    return kept, others
