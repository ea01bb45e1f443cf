// Hopper's own instructions: copies of whole boxes, the barriers that count them, and products by four warps at once.
#pragma once

#include <cuda.h>

#include "tensor_cores.cuh"

namespace torch2trt {

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same place in another block of the cluster.
__device__ inline const float* in_block(unsigned rank, const float* place) {
  return static_cast<const float*>(__cluster_map_shared_rank(place, rank));
}

__device__ inline void await_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <int kThreads>
__device__ inline void await_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// It orders no memory, so it does not wait for stores.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A round ends when all have arrived, and so have the bytes that they expect.
struct Barrier {
  unsigned address;

  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ void expect(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  __device__ void await(unsigned round) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::"r"(address),
        "r"(round & 1)
        : "memory");
  }
};

__device__ inline void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// What lies outside the tensor arrives as zeros.
__device__ inline void start_box(unsigned to, const CUtensorMap& map, int4 corner, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address)
      : "memory");
}

// Rows of 64 or 32 halves, as a box arrives: in eights of rows, shuffled as in `SharedRows`.
template <int kDepth>
__device__ inline uint64_t factor_at(unsigned address) {
  constexpr uint64_t kShuffle = kDepth == 64 ? 1 : 2, kEightRowsApart = 8 * 2 * kDepth;
  return kShuffle << 62 | kEightRowsApart / 16 << 32 | 1 << 16 | (address & 0x3ffff) / 16;
}

// clang-format off
#define NAMES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define NAMES_48 NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define NAMES_64 NAMES_48 ", %26, %27, %28, %29, %30, %31, %32, %33"
#define NAMES_96 NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define NAMES_128 NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define NAMES_256 NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103"   \
  ", %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121"    \
  ", %122, %123, %124, %125, %126, %127, %128, %129"
#define SUMS_8(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_16(n) SUMS_8(n), SUMS_8(n + 1)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 2)
#define SUMS_48(n) SUMS_32(n), SUMS_16(n + 4)
#define SUMS_64(n) SUMS_32(n), SUMS_32(n + 4)
#define SUMS_96(n) SUMS_64(n), SUMS_32(n + 8)
#define SUMS_128(n) SUMS_64(n), SUMS_64(n + 8)
#define SUMS_256(n) SUMS_128(n), SUMS_128(n + 16)

// Adds 16 terms to 64 rows, of which each warp has 16. The factors count as written, so that they are named first.
#define START_PRODUCT(columns)                                                                   \
  __device__ inline void start_product(Sums (&sums)[columns / 8], uint64_t left, uint64_t right) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" NAMES_##columns \
                 "}, %0, %1, 1, 1, 1, 0, 0;" : "+l"(left), "+l"(right), SUMS_##columns(0));      \
  }
START_PRODUCT(32) START_PRODUCT(48) START_PRODUCT(64) START_PRODUCT(96) START_PRODUCT(128) START_PRODUCT(256)

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// clang-format on

__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kLatest>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLatest) : "memory");
}

// Keeps the compiler from reading the sums before that wait.
__device__ inline Sums& awaited(Sums& sums) {
  asm volatile("" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]));
  return sums;
}

}  // namespace torch2trt
