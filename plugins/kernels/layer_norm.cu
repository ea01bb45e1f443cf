// Layer norm. Up to a warp's lanes share a row, and keep its start in registers between the three passes.
//
// A lane has four channels at a time, so that a warp writes whole sectors of float32.
#include "eights.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 128;

struct alignas(16) Four {
  float of[4];
};

__device__ Four load_four(Scalar type, const void* data, int place) {
  if (type == Scalar::kFloat) return static_cast<const Four*>(data)[place / 4];
  uint2 bits = static_cast<const uint2*>(data)[place / 4];
  auto x = reinterpret_cast<const __half*>(&bits);
  return {{x[0], x[1], x[2], x[3]}};
}

__host__ __device__ int lanes_for(const LayerNorm& n) { return n.channels > 128 ? 32 : 1 << ceil_log2(n.channels / 8); }

template <int kKept>
__global__ __launch_bounds__(kThreads) void normalise(LayerNorm n) {
  int lanes = lanes_for(n), first = (threadIdx.x & (lanes - 1)) * 4;
  int own_row = blockIdx.x * (kThreads / lanes) + threadIdx.x / lanes;
  int start = min(own_row, n.rows - 1) * n.channels;  // every lane must take part in the sums
  if (blockIdx.x < 2) prefetch(blockIdx.x ? n.bias : n.weights, 4 * n.channels, threadIdx.x, kThreads);
  await_inputs();

  auto floats = [](const float* data, int channel) { return load_four(Scalar::kFloat, data, channel); };
  auto for_kept = [&](auto each) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) each(i, min(first + i * 4 * lanes, n.channels - 4));
  };
  Four kept[kKept], weights[kKept], biases[kKept];
  if (n.type == Scalar::kFloat) {
    for_kept([&](int i, int channel) { kept[i] = load_four(Scalar::kFloat, n.x, start + channel); });
  } else {
    for_kept([&](int i, int channel) { kept[i] = load_four(Scalar::kHalf, n.x, start + channel); });
  }
  for_kept([&](int i, int channel) { weights[i] = floats(n.weights, channel), biases[i] = floats(n.bias, channel); });
  auto for_own = [&](auto each) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (int channel = first + i * 4 * lanes; channel < n.channels) each(channel, kept[i], weights[i], biases[i]);
    }
#pragma unroll 1
    for (int channel = first + kKept * 4 * lanes; channel < n.channels; channel += 4 * lanes) {
      each(channel, load_four(n.type, n.x, start + channel), floats(n.weights, channel), floats(n.bias, channel));
    }
  };
  auto mean_of = [&](auto term) {
    float sum = 0;
    for_own([&](int, const Four& x, const Four&, const Four&) {
      sum += (term(x.of[0]) + term(x.of[1])) + (term(x.of[2]) + term(x.of[3]));
    });
#pragma unroll
    for (int apart = 16; apart; apart /= 2) {
      float other = __shfl_xor_sync(~0u, sum, apart);
      sum += apart < lanes ? other : 0;
    }
    return sum / n.channels;
  };

  // Measured from one of its values, a constant row has no deviation at all, as in eager.
  float origin = __shfl_sync(~0u, kept[0].of[0], 0, lanes), rest = mean_of([&](float x) { return x - origin; });
  auto deviation = [&](float x) { return x - origin - rest; };
  float scale = rsqrtf(mean_of([&](float x) { return deviation(x) * deviation(x); }) + n.epsilon);
  if (own_row >= n.rows) return;
  for_own([&](int channel, Four y, const Four& weight, const Four& bias) {
#pragma unroll
    for (int i = 0; i < 4; ++i) y.of[i] = deviation(y.of[i]) * scale * weight.of[i] + bias.of[i];
    unsigned four = unsigned(start + channel) / 4;
    if (n.half_y) static_cast<uint2*>(n.half_y)[four] = {halves(y.of[0], y.of[1]), halves(y.of[2], y.of[3])};
    if (n.float_y) static_cast<Four*>(n.float_y)[four] = y;
  });
}

}  // namespace

cudaError_t layer_norm(const LayerNorm& n, cudaStream_t stream) {
  int fours = ceil_div(n.channels, 4 * lanes_for(n));
  auto kernel = fours <= 2 ? normalise<2> : fours <= 4 ? normalise<4> : fours <= 6 ? normalise<6> : normalise<8>;
  return launch(kernel, ceil_div(n.rows, kThreads / lanes_for(n)), kThreads, 0, n, stream);
}

}  // namespace torch2trt
