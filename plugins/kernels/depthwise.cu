// Depthwise convolutions. A thread has eight channels of a few pixels in a row, whose windows overlap.
#include "eights.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 128, kPixels = 4;

// A thread's pixels lie a dilation apart, so threads of that many phases share each stretch of a row.
struct Plan : Depthwise {
  Divisor eights, phases, stretches, lines;
};

template <int kWidth, int kStride>
__global__ __launch_bounds__(kThreads, 4) void convolve(Plan d) {
  const Window &down = d.form.vertical, &across = d.form.horizontal;
  unsigned image = blockIdx.x * kThreads + threadIdx.x;
  int channel = 8 * d.eights.take_remainder(image), first = d.phases.take_remainder(image);
  first += d.stretches.take_remainder(image) * across.dilation * kPixels;
  int line = image, own_y = d.lines.take_remainder(image);
  await_inputs();
  if (image >= unsigned(d.out.batch)) return;

  constexpr int kSpan = (kPixels - 1) * kStride + kWidth;
  Eight sums[kPixels], bias = load_eight(d.bias + channel);
#pragma unroll
  for (Eight& sum : sums) sum = bias;
  for (int tap = 0; tap < down.length; ++tap) {
    unsigned y = own_y * down.stride - down.padding + tap * down.dilation;
    if (y >= unsigned(d.in.height)) continue;
    auto row = static_cast<const __half*>(d.x) + (image * d.in.height + y) * d.in.width * d.channels + channel;
    uint4 bits[kSpan];
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      unsigned x = first * kStride - across.padding + j * across.dilation;
      bits[j] = x < unsigned(d.in.width) ? *reinterpret_cast<const uint4*>(row + x * d.channels) : uint4{};
    }
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      Eight weight = load_eight(static_cast<const __half*>(d.weights) + (tap * kWidth + k) * d.channels + channel);
#pragma unroll
      for (int n = 0; n < kPixels; ++n) {
        Eight x = widened(bits[n * kStride + k]);
        for_eight([&](int i) { sums[n].of[i] += x.of[i] * weight.of[i]; });
      }
    }
  }
  activate(sums, d.form);
#pragma unroll
  for (int n = 0; n < kPixels; ++n) {
    int x = first + n * across.dilation;
    if (x < d.out.width) store_eight(Scalar::kHalf, d.y, (line * d.out.width + x) * d.channels + channel, sums[n]);
  }
}

template <int kWidth>
auto with_stride(int stride) {
  return stride == 1 ? convolve<kWidth, 1> : convolve<kWidth, 2>;
}

}  // namespace

cudaError_t depthwise(const Depthwise& d, cudaStream_t stream) {
  auto [width, stride, padding, dilation] = d.form.horizontal;
  bool is_known = (width == 3 || width == 5 || width == 7) && (stride == 1 || (stride == 2 && dilation == 1));
  if (!is_known) return cudaErrorInvalidValue;
  auto kernel = width == 3 ? with_stride<3>(stride) : width == 5 ? with_stride<5>(stride) : with_stride<7>(stride);
  int64_t eights = d.channels / 8, stretches = ceil_div(d.out.width, kPixels * dilation);
  int64_t threads = eights * dilation * stretches * d.out.height * d.out.batch;
  if (threads > INT32_MAX) return cudaErrorInvalidValue;
  Plan plan{d, eights, dilation, stretches, d.out.height};
  return launch(kernel, ceil_div(threads, kThreads), kThreads, 0, plan, stream);
}

}  // namespace torch2trt
