// Every form of F.interpolate, in one pass.
#include "samplers.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 256, kMostColumns = 4 * kThreads;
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

// A block makes a run of one target row. It blends the source rows first, so that neighbouring threads read
// neighbouring addresses, and then blends along the width in shared memory.
template <typename T, bool kIsCubic>
__global__ void __launch_bounds__(kThreads)
    shrink_rows(const T* __restrict__ x, T* __restrict__ y, int run, unsigned runs_per_row, Geometry g) {
  __shared__ float blends[kMostColumns], weights[kThreads];
  unsigned line = blockIdx.x / runs_per_row, plane = line / g.y.target;
  int first = (blockIdx.x - line * runs_per_row) * run, count = min(run, g.x.target - first);
  FilterWindow<kIsCubic> rows(g.y, line - plane * g.y.target);
  int left = FilterWindow<kIsCubic>::start_of(g.x, first), height = rows.end - rows.start;
  int width = FilterWindow<kIsCubic>::end_of(g.x, first + count - 1) - left;
  if (threadIdx.x < height) weights[threadIdx.x] = rows.weight(rows.start + threadIdx.x);
  __syncthreads();

  constexpr int kColumns = kMostColumns / kThreads;
  float sums[kColumns] = {};
  x += plane * g.source_pixels() + (rows.start * g.x.source + left);
#pragma unroll 4
  for (int row = 0; row < height; ++row, x += g.x.source) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (int column = threadIdx.x + i * kThreads; column < width) sums[i] += weights[row] * load(x + column);
    }
  }
#pragma unroll
  for (int i = 0; i < kColumns; ++i) blends[threadIdx.x + i * kThreads] = sums[i];
  __syncthreads();

  if (threadIdx.x >= count) return;
  FilterWindow<kIsCubic> columns(g.x, first + threadIdx.x);
  float sum = 0;
  for (int column = columns.start; column < columns.end; ++column) sum += columns.weight(column) * blends[column - left];
  y[int64_t(line) * g.x.target + first + threadIdx.x] = T(sum);
}

// Returns false where the resize does not shrink rows, or its windows are too large for a block.
template <bool kIsCubic, typename T>
bool launch_shrinking(const T* x, int64_t planes, const Geometry& g, T* y, cudaStream_t stream) {
  auto window = [](const Axis& axis) { return (kIsCubic ? 4 : 2) * std::max(axis.step, 1.0f) + 3; };
  bool is_exact = g.x.source < 1 << 20 && g.y.source < 1 << 20;  // float32 then places a window to within a pixel
  if (g.x.step < 2 || window(g.y) > kThreads || window(g.x) > kMostColumns / 2 || !is_exact) return false;
  int runs_per_row = ceil_div(g.x.target, std::min(int((kMostColumns - window(g.x)) / g.x.step), kThreads));
  int64_t blocks = planes * g.y.target * runs_per_row;
  if (blocks > INT32_MAX) return false;
  shrink_rows<T, kIsCubic><<<blocks, kThreads, 0, stream>>>(x, y, ceil_div(g.x.target, runs_per_row), runs_per_row, g);
  return true;
}

}  // namespace

cudaError_t resize(Scalar scalar, const void* x, int64_t planes, const Resize& resize, void* y, cudaStream_t stream) {
  Geometry g(resize);
  if (planes * g.target_pixels() == 0) return cudaSuccess;
  if (!g.is_addressable()) return cudaErrorInvalidValue;
  int64_t groups = std::min(planes, ceil_div(kEnoughThreads, g.target_pixels()));
  return with_scalar(scalar, [&](auto type) {
    using T = typename decltype(type)::type;
    auto source = static_cast<const T*>(x);
    auto target = static_cast<T*>(y);
    auto launch = [&](auto sampler) {
      resize_planes<T, typename decltype(sampler)::type>
          <<<ceil_div(groups * g.target_pixels(), kThreads), kThreads, 0, stream>>>(source, target, planes, groups, g);
    };
    if (g.filter == Filter::kArea) {
      launch(Type<Area>());
    } else if (g.filter == Filter::kAntialiasedLinear) {
      if (!launch_shrinking<false>(source, planes, g, target, stream)) launch(Type<Antialiased<false>>());
    } else if (g.filter == Filter::kAntialiasedCubic) {
      if (!launch_shrinking<true>(source, planes, g, target, stream)) launch(Type<Antialiased<true>>());
    } else {
      with_bit_exact_sampler(g, launch);
    }
  });
}

}  // namespace torch2trt
