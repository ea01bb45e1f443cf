"""argmax, topk, sort and NMS, with eager's ties and dtypes."""
