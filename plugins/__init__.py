"""CUDA kernels as TensorRT plugins, and what compiles them. Its command is: python -m torch2trt.plugins"""
