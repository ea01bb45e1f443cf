// What all the kernels share: the two float types, and their order as integers.
#pragma once

#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace torch2trt {

// A score's rank above its reversed index, so that the largest key is the first best score.
using Key = unsigned long long;

template <typename T>
struct Type {
  using type = T;
};

template <typename Launch>
cudaError_t with_scalar(Scalar scalar, Launch launch) {
  scalar == Scalar::kHalf ? launch(Type<__half>()) : launch(Type<float>());
  return cudaGetLastError();
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

__host__ __device__ inline int ceil_log2(int64_t n) {
  int bits = 0;
  while (int64_t(1) << bits < n) ++bits;
  return bits;
}

__device__ inline float load(const float* address) { return __ldg(address); }
__device__ inline float load(const __half* address) { return __half2float(__ldg(address)); }

__device__ inline void store(Indices indices, int64_t place, int index) {
  if (indices.are_int64) {
    static_cast<int64_t*>(indices.data)[place] = unsigned(index);
  } else {
    static_cast<int32_t*>(indices.data)[place] = index;
  }
}

__device__ inline Indices operator+(Indices indices, int64_t places) {
  return {static_cast<int32_t*>(indices.data) + (places << indices.are_int64), indices.are_int64};
}

__device__ inline float rounded_to_half(float x) { return __half2float(__float2half_rn(x)); }

// Never 0. All NaNs are equal and above infinity, and so are the two zeros equal.
template <unsigned kSign, unsigned kInfinity>
__device__ inline unsigned rank_of_bits(unsigned bits, bool largest) {
  unsigned magnitude = min(bits & (kSign - 1), kInfinity + 1);
  bool is_negative = (bits & kSign) && magnitude <= kInfinity;
  return is_negative == largest ? kSign - magnitude : kSign + magnitude;
}

__device__ inline unsigned rank_of(float x, bool largest) {
  return rank_of_bits<0x80000000u, 0x7f800000u>(__float_as_uint(x), largest);
}

__device__ inline unsigned rank_of(__half x, bool largest) {
  return rank_of_bits<0x8000u, 0x7c00u>(__half_as_ushort(x), largest);
}

// Whether a later score takes the lead in eager's argmax.
__device__ inline bool overtakes(float score, float best) { return !(score <= best) && best == best; }

}  // namespace torch2trt
