// Layer norm. Up to a warp's lanes share a row, and keep its start in registers between the three passes.
#include "eights.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 128, kKept = 4;

__host__ __device__ int lanes_for(const LayerNorm& n) { return n.channels > 128 ? 32 : 1 << ceil_log2(n.channels / 8); }

__global__ __launch_bounds__(kThreads) void normalise(LayerNorm n) {
  int lanes = lanes_for(n), first = threadIdx.x % lanes * 8;
  int own_row = blockIdx.x * (kThreads / lanes) + threadIdx.x / lanes;
  int start = min(own_row, n.rows - 1) * n.channels;  // every lane must take part in the sums
  await_inputs();

  Eight kept[kKept], weights[kKept], biases[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    int channel = first + i * 8 * lanes;
    if (channel >= n.channels) break;
    kept[i] = load_eight(n.type, n.x, start + channel);
    weights[i] = load_eight(n.weights + channel), biases[i] = load_eight(n.bias + channel);
  }
  auto for_own = [&](auto each) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (int channel = first + i * 8 * lanes; channel < n.channels) each(channel, kept[i], weights[i], biases[i]);
    }
    for (int channel = first + kKept * 8 * lanes; channel < n.channels; channel += 8 * lanes) {
      each(channel, load_eight(n.type, n.x, start + channel), load_eight(n.weights + channel),
           load_eight(n.bias + channel));
    }
  };
  auto mean_of = [&](auto term) {
    float sum = 0;
    for_own([&](int, const Eight& x, const Eight&, const Eight&) { for_eight([&](int i) { sum += term(x.of[i]); }); });
    for (int apart = lanes / 2; apart; apart /= 2) sum += __shfl_xor_sync(~0u, sum, apart);
    return sum / n.channels;
  };

  // Measured from one of its values, a constant row has no deviation at all, as in eager.
  float origin = __shfl_sync(~0u, kept[0].of[0], 0, lanes), rest = mean_of([&](float x) { return x - origin; });
  auto deviation = [&](float x) { return x - origin - rest; };
  float scale = rsqrtf(mean_of([&](float x) { return deviation(x) * deviation(x); }) + n.epsilon);
  if (own_row >= n.rows) return;
  for_own([&](int channel, Eight y, const Eight& weight, const Eight& bias) {
    for_eight([&](int i) { y.of[i] = deviation(y.of[i]) * scale * weight.of[i] + bias.of[i]; });
    if (n.half_y) store_eight(Scalar::kHalf, n.half_y, start + channel, y);
    if (n.float_y) store_eight(Scalar::kFloat, n.float_y, start + channel, y);
  });
}

}  // namespace

cudaError_t layer_norm(const LayerNorm& n, cudaStream_t stream) {
  return launch(normalise, ceil_div(n.rows, kThreads / lanes_for(n)), kThreads, 0, n, stream);
}

}  // namespace torch2trt
