// Every form of F.interpolate, in one pass.
#include "samplers.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 256;
constexpr int kEnoughThreads = 1 << 19;

// A thread sets up one pixel's sampler, and uses it on every `groups`-th plane.
template <typename T, typename Sampler>
__global__ void __launch_bounds__(kThreads)
    resize_planes(const T* __restrict__ x, T* __restrict__ y, int64_t planes, unsigned groups, Geometry g) {
  unsigned thread = blockIdx.x * kThreads + threadIdx.x, pixels = g.target_pixels();
  unsigned group = thread / pixels, pixel = thread - group * pixels;
  if (group >= groups) return;
  Sampler sample(g, g.pixel(pixel));
  for (int64_t plane = group; plane < planes; plane += groups) {
    y[plane * pixels + pixel] = T(sample(x + plane * g.source_pixels()));
  }
}

}  // namespace

cudaError_t resize(Scalar scalar, const void* x, int64_t planes, const Resize& resize, void* y, cudaStream_t stream) {
  Geometry g(resize);
  if (planes * g.target_pixels() == 0) return cudaSuccess;
  if (!g.is_addressable()) return cudaErrorInvalidValue;
  int64_t groups = std::min(planes, ceil_div(kEnoughThreads, g.target_pixels()));
  return with_scalar(scalar, [&](auto type) {
    using T = typename decltype(type)::type;
    auto launch = [&](auto sampler) {
      resize_planes<T, typename decltype(sampler)::type>
          <<<ceil_div(groups * g.target_pixels(), kThreads), kThreads, 0, stream>>>(
              static_cast<const T*>(x), static_cast<T*>(y), planes, groups, g);
    };
    if (g.filter == Filter::kArea) {
      launch(Type<Area>());
    } else if (!with_bit_exact_sampler(g, launch)) {
      g.filter == Filter::kAntialiasedCubic ? launch(Type<Antialiased<true>>()) : launch(Type<Antialiased<false>>());
    }
  });
}

}  // namespace torch2trt
