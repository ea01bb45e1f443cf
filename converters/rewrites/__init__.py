"""The passes over the whole graph that know particular ops. `PASSES`, in `torch2trt._rewrite`, puts them in order."""
