"""Half-precision products, norms and attention by our own kernels, where TensorRT's are inexact or slow."""
