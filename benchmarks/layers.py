"""What exactness costs with no plugins: each selection and resize beside the bare layer and eager, in GPU time.

The bare layers are wrong on NaN, masked scores and some sizes. All three run under a CUDA graph and return int64.
"""

from functools import partial
from statistics import median

import torch
import torch.nn.functional as F

from timing import on_the_gpu
from torch2trt import tensorrt_converter, torch2trt, trt


def bare_topk(x, k, dim, largest=True):
    return tuple(x.topk(k, dim, largest))


@tensorrt_converter(f"{__name__}.bare_topk")
def convert_bare_topk(ctx):
    x, k, dim, largest = (*ctx.method_args, True)[:4]
    layer = ctx.network.add_topk(x._trt, trt.TopKOperation.MAX if largest else trt.TopKOperation.MIN, k, 1 << dim)
    for number, result in enumerate(ctx.method_return):
        result._trt = layer.get_output(number)


def argmax(dim):
    return "argmax", lambda x: x.argmax(dim), lambda x: bare_topk(x, 1, dim)[1], {}


def topk(k, has_layer=True):
    return f"topk {k}", lambda x: x.topk(k), (lambda x: bare_topk(x, k, 1)) if has_layer else None, {}


def sort(has_layer=True):
    bare = (lambda x: bare_topk(x, x.shape[1], 1, False)) if has_layer else None
    return "stable sort", lambda x: x.sort(stable=True), bare, {}


def gathered(mode):
    resize = partial(F.interpolate, size=(512, 1024), mode=mode)
    return f"{mode} to 512x1024, exact-layers", resize, resize, {"resize": "exact-layers"}


def shrunk(mode, **options):
    name = f"antialiased {mode}" if options else mode
    return f"{name} to 224x224", partial(F.interpolate, size=(224, 224), mode=mode, **options), None, {}


def warp(x):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False)


# Each row: the input's shape and dtype, a name, the model, the same with the bare layer, and options.
ROWS = [
    ((1, 21, 512, 1024), torch.float16, *argmax(1)),
    ((1, 21, 512, 1024), torch.float32, *argmax(1)),
    ((1, 150, 512, 512), torch.float16, *argmax(1)),
    ((8400, 80), torch.float32, *argmax(1)),
    ((8, 50257), torch.float32, *argmax(1)),
    ((32, 1000), torch.float32, *topk(5)),
    ((8400, 80), torch.float32, *topk(5)),
    ((8, 50257), torch.float32, *topk(50)),
    ((8, 50257), torch.float16, *topk(50)),
    ((1, 672000), torch.float32, *topk(300)),
    ((1, 25200), torch.float32, *topk(5000, has_layer=False)),
    ((64, 20), torch.float32, *sort()),
    ((32, 300), torch.float32, *sort()),
    ((1024, 300), torch.float32, *sort()),
    ((1, 3000), torch.float32, *sort()),
    ((64, 3000), torch.float32, *sort()),
    ((1, 200000), torch.float32, *sort(has_layer=False)),
    (
        (1, 64, 256, 256),
        torch.float32,
        "max pool with indices",
        partial(F.max_pool2d, kernel_size=2, return_indices=True),
        partial(F.max_pool2d, kernel_size=2),
        {},
    ),
    *(((1, 21, 64, 128), torch.float32, *gathered(mode)) for mode in ("nearest", "bilinear", "bicubic")),
    ((1, 3, 1080, 1920), torch.float32, *shrunk("area")),
    ((1, 3, 1080, 1920), torch.float32, *shrunk("bilinear", antialias=True)),
    ((1, 32, 256, 256), torch.float32, "grid_sample", warp, None, {}),
]


def converted(shape, dtype, name, model, bare, options):
    x = torch.randn(shape, dtype=dtype, device="cuda")
    ours = torch2trt(model, [x], plugins=False, **options)
    # Among tied scores, topk may give other indices than eager's.
    got, want = (call(x).values if name.startswith("topk") else call(x) for call in (ours, model))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4 if torch.is_tensor(want) and want.ndim == 4 else 0)
    return name, x, [ours, bare and torch2trt(bare, [x]), model]


def report(entries):
    print(f"{torch.cuda.get_device_name()}, TensorRT {trt.__version__}, torch {torch.__version__}; microseconds\n")
    print("| Operation | Input | torch2trt | Bare layer | Eager |\n|---|---|---|---|---|")
    for name, x, functions in entries:
        times = [f"{median(on_the_gpu(function, x)):.1f}" if function else "" for function in functions]
        print(f"| {name} | {str(x.dtype)[6:]} {'x'.join(map(str, x.shape))} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    report([converted(*row) for row in ROWS])
