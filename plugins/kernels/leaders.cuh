// The best class so far at two pixels, in as few instructions as each GPU allows.
//
// A NaN sticks in `best` and leaves `label` meaningless. `before` is the best score among the classes before `label`.
#pragma once

#include "numbers.cuh"

namespace torch2trt {

template <bool kRounds>
struct FloatLeaders {
  float bests[2] = {-INFINITY, -INFINITY}, befores[2] = {-INFINITY, -INFINITY};
  int labels[2] = {0, 0};

  __device__ void offer(float first, float second, int label) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float score = i ? second : first;
      if (kRounds) score = rounded_to_half(score);
      if (score > bests[i]) labels[i] = label, befores[i] = bests[i];
#if __CUDA_ARCH__ >= 800
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(bests[i]) : "f"(score));
#else
      if (score > bests[i] || score != score) bests[i] = score;
#endif
    }
  }

  __device__ float best(int i) const { return bests[i]; }
  __device__ float before(int i) const { return befores[i]; }
  __device__ int label(int i) const { return labels[i]; }
};

constexpr int kMostPackedClasses = 1 << 16;

#if __CUDA_ARCH__ >= 800
// Each word holds both pixels.
struct HalfLeaders {
  static constexpr unsigned kMinusInfinities = 0xfc00fc00u;
  unsigned bests = kMinusInfinities, befores = kMinusInfinities, labels = 0;

  __device__ void offer(float first, float second, int label) {
    unsigned scores, wins;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(scores) : "f"(second), "f"(first));
    asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(wins) : "r"(scores), "r"(bests));
    labels = (wins & (label * 0x10001u)) | (~wins & labels);
    befores = (wins & bests) | (~wins & befores);
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(bests) : "r"(scores));
  }

  __device__ float best(int i) const { return __half2float(__ushort_as_half(bests >> 16 * i)); }
  __device__ float before(int i) const { return __half2float(__ushort_as_half(befores >> 16 * i)); }
  __device__ int label(int i) const { return labels >> 16 * i & 0xffff; }
};
#else
struct HalfLeaders : FloatLeaders<true> {};
#endif

}  // namespace torch2trt
