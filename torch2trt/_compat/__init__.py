"""The bodies of the names that programs written for NVIDIA's torch2trt use."""
