"""What this machine can run."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
HAS_HALF = HAS_GPU or torch.__version__ >= "2.3"
ROUTES = ["auto", "exact-layers", pytest.param("plugin", marks=pytest.mark.plugins)]
needs_half = pytest.mark.skipif(not HAS_HALF, reason="this torch has few half-precision kernels for the CPU")
