// What the kernels of layers.h share: eight channels at a time, activations, and the launch.
#pragma once

#include <mutex>

#include "layers.h"
#include "numbers.cuh"

namespace torch2trt {

// Divides a number below 2**31 by a multiplication and a shift. A GPU takes twenty instructions over a division.
struct Divisor {
  unsigned value, shift, factor;

  Divisor(int64_t number)
      : value(std::max<int64_t>(number, 1)),
        shift(ceil_log2(value)),
        factor((((uint64_t(1) << shift) - value) << 32) / value + 1) {}

  // Leaves the quotient in `number`.
  __host__ __device__ unsigned take_remainder(unsigned& number) const {
    unsigned whole = number;
    number = (unsigned(uint64_t(whole) * factor >> 32) + whole) >> shift;
    return whole - number * value;
  }
};

struct Eight {
  float of[8];
};

template <typename Each>
__device__ inline void for_eight(Each each) {
#pragma unroll
  for (int i = 0; i < 8; ++i) each(i);
}

// These are plain loads. One through the read-only cache could be moved ahead of `await_inputs`.
__device__ inline Eight load_eight(const float* address) {
  float4 a = reinterpret_cast<const float4*>(address)[0], b = reinterpret_cast<const float4*>(address)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ inline Eight widened(uint4 bits) {
  Eight x;
  for_eight([&](int i) { x.of[i] = __half2float(reinterpret_cast<const __half*>(&bits)[i]); });
  return x;
}

__device__ inline Eight load_eight(const __half* address) { return widened(*reinterpret_cast<const uint4*>(address)); }

__device__ inline Eight load_eight(Scalar type, const void* data, int place) {
  return type == Scalar::kHalf ? load_eight(static_cast<const __half*>(data) + place)
                               : load_eight(static_cast<const float*>(data) + place);
}

__device__ inline unsigned halves(float first, float second) {
  __half2 pair = __floats2half2_rn(first, second);
  return reinterpret_cast<unsigned&>(pair);
}

__device__ inline uint4 narrowed(const Eight& y) {
  return {halves(y.of[0], y.of[1]), halves(y.of[2], y.of[3]), halves(y.of[4], y.of[5]), halves(y.of[6], y.of[7])};
}

__device__ inline void store_eight(Scalar type, void* data, int place, const Eight& y) {
  const float* v = y.of;
  if (type == Scalar::kHalf) {
    *reinterpret_cast<uint4*>(static_cast<__half*>(data) + place) = narrowed(y);
  } else {
    auto to = reinterpret_cast<float4*>(static_cast<float*>(data) + place);
    to[0] = {v[0], v[1], v[2], v[3]}, to[1] = {v[4], v[5], v[6], v[7]};
  }
}

// Unlike fmaxf and fminf, it keeps NaN.
__device__ inline float clipped(float x, float most) { return x < 0 ? 0 : x > most ? most : x; }
__device__ inline float hardsigmoid(float x) { return clipped(x + 3, 6) * (1.f / 6); }

// These give 0 below 1e-38, as half does. CUDA's own fast functions spend three more instructions on that range.
__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float exponential(float x) { return power_of_two(x * 1.44269504f); }
__device__ inline float sigmoid(float x) { return inverse(1 + exponential(-x)); }

// By a minimax fit to the logarithm of the tail, which keeps GELU within 7e-7.
__device__ inline float normal_share_below(float x) {
  float t = fabsf(x), higher = -0.0522813509f + t * (0.00725309822f + t * -0.000495731705f);
  float tail = power_of_two(-1 + t * (-1.15104704f + t * (-0.459459868f + t * higher)));
  return x > 0 ? 1 - tail : tail;
}

template <int kCount>
__device__ inline void activate_whole(Eight (&values)[kCount], const Convolving& form) {
  auto apply = [&](auto function) {
#pragma unroll
    for (Eight& y : values) for_eight([&](int i) { y.of[i] = function(y.of[i]); });
  };
  switch (form.activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return apply([](float x) { return x < 0 ? 0 : x; });
    case Activation::kRelu6:
      return apply([](float x) { return clipped(x, 6); });
    case Activation::kLeakyRelu:
      return apply([&](float x) { return x < 0 ? x * form.slope : x; });
    case Activation::kSigmoid:
      return apply([](float x) { return sigmoid(x); });
    case Activation::kSilu:
      return apply([](float x) { return x * sigmoid(x); });
    case Activation::kHardsigmoid:
      return apply([](float x) { return hardsigmoid(x); });
    case Activation::kHardswish:
      return apply([](float x) { return x * hardsigmoid(x); });
    case Activation::kGelu:
      return apply([](float x) { return x * normal_share_below(x); });
    case Activation::kTanhGelu:
      return apply([](float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); });
  }
}

// The gain has passes of its own. Inside the curves, it would spill the largest tiles' registers.
template <int kCount>
__device__ inline void activate(Eight (&values)[kCount], const Convolving& form) {
  auto multiply = [&](float factor) {
#pragma unroll
    for (Eight& y : values) for_eight([&](int i) { y.of[i] *= factor; });
  };
  Activation kind = form.activation;
  bool is_scaled = form.gain != 1 && kind >= Activation::kSigmoid;
  if (is_scaled) multiply(form.gain);
  activate_whole(values, form);
  if (is_scaled && kind != Activation::kSigmoid && kind != Activation::kHardsigmoid) multiply(__frcp_rn(form.gain));
}

// From Hopper on, a kernel starts while the one before it runs. It may touch no tensor before this call.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Into the L2 cache, which is safe before that call. It pays only where the kernel starts early.
__device__ inline void prefetch(const void* start, unsigned bytes, unsigned thread, unsigned threads) {
#if __CUDA_ARCH__ >= 900
  constexpr unsigned kLine = 128;
#pragma unroll 1
  for (unsigned at = thread * kLine; at < bytes; at += threads * kLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(start) + at));
  }
#endif
}

inline int multiprocessors() {
  int device = 0, count = 1;
  cudaGetDevice(&device), cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

template <typename Arguments>
cudaError_t launch(void (*kernel)(Arguments), int64_t blocks, int threads, int shared_bytes, const Arguments& arguments,
                   cudaStream_t stream, unsigned cluster = 1) {
  cudaFuncAttributes compiled;
  if (cudaError_t error = cudaFuncGetAttributes(&compiled, kernel)) return error;
  if (compiled.ptxVersion < 80) return cudaErrorNoKernelImageForDevice;
  if (blocks == 0) return cudaSuccess;
  if (shared_bytes > compiled.maxDynamicSharedSizeBytes) {
    static std::mutex raising;  // or another thread could lower the limit again
    std::lock_guard<std::mutex> lock(raising);
    cudaFuncGetAttributes(&compiled, kernel);
    int most = std::max(shared_bytes, compiled.maxDynamicSharedSizeBytes);
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
  }
#if CUDART_VERSION >= 12030  // an earlier one cannot put an early start in a graph
  // A multiprocessor divides its memory anew only when it is idle, which would keep the next kernel from starting
  // early.
  if (compiled.ptxVersion >= 90 && compiled.preferredShmemCarveout != cudaSharedmemCarveoutMaxShared) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  }
  cudaLaunchAttribute manner[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                  {cudaLaunchAttributeClusterDimension}};
  manner[0].val.programmaticStreamSerializationAllowed = 1, manner[1].val.clusterDim = {cluster, 1, 1};
  cudaLaunchConfig_t config{unsigned(blocks), unsigned(threads), size_t(shared_bytes), stream, manner};
  config.numAttrs = (compiled.ptxVersion >= 90) + (cluster > 1);
  cudaLaunchKernelEx(&config, kernel, arguments);
#else
  kernel<<<unsigned(blocks), threads, shared_bytes, stream>>>(arguments);
#endif
  return cudaGetLastError();
}

}  // namespace torch2trt
