"""CUDA kernels for resizing, argmax and topk as TensorRT plugins. Build them: python -m torch2trt.plugins build"""
