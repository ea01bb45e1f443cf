// Tiles of halves in shared memory, and their products. Before Ampere these do nothing, and `launch` refuses them.
#pragma once

#include "eights.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define FROM_AMPERE(...) asm volatile(__VA_ARGS__)
#else
#define FROM_AMPERE(...)
#endif

namespace torch2trt {

extern __shared__ float4 shared_memory[];

// Rows of `kDepth` halves. Their eights are shuffled, so that eight rows can be read at once from different banks.
template <int kDepth>
struct SharedRows {
  static constexpr int kEights = kDepth / 8, kRowBytes = 2 * kDepth;
  unsigned address = __cvta_generic_to_shared(shared_memory);

  __device__ SharedRows from(int row) const { return {address + row * kRowBytes}; }  // a multiple of 8

  __device__ static unsigned place(unsigned row, unsigned eight) {
    return row * kRowBytes + 16 * (eight ^ (kEights >= 8 ? row & 7 : row >> 1 & 3));
  }

  // Where a lane finds its part of a square. That is a left factor or, transposed, a right one whose rows are terms.
  __device__ static unsigned lane_in_rows(int row, int step) {
    unsigned lane = threadIdx.x % 32;
    return place(row + lane % 16, 2 * step + lane / 16);
  }

  // Likewise for a right factor, each of whose columns is a row here.
  __device__ static unsigned lane_in_columns(int row, int step) {
    unsigned lane = threadIdx.x % 32;
    return place(row + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
  }

  // The square that lies `down` squares below the lane's first, and `across` beside it.
  __device__ unsigned square(unsigned lane_place, int down, int across) const {
    return address + (lane_place ^ 32 * across) + down * 16 * kRowBytes;
  }
};

// Eight halves, or else zeros, for which `from` is not read. A branch around it would keep it from overlapping
// products.
template <bool kIsCached = false>
__device__ inline void start_copy(unsigned to, const void* from, bool exists, bool is_wanted = true) {
#define COPY(cache)                                                     \
  FROM_AMPERE("{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." cache \
              ".shared.global [%0], [%1], 16, %2;}" ::"r"(to),          \
              "l"(from), "r"(exists ? 16 : 0), "r"(int(is_wanted)))
  if constexpr (kIsCached) {
    COPY("ca");
  } else {
    COPY("cg");
  }
#undef COPY
}

__device__ inline void end_stage() { FROM_AMPERE("cp.async.commit_group;"); }

// Until the whole block's copies have arrived, but for those of the latest stages.
template <int kLatest>
__device__ inline void await_stages() {
  FROM_AMPERE("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
  __syncthreads();
}

// A lane's share of 16 x 16 halves.
struct Square {
  unsigned pairs[4];
};

// A lane's share of 16 x 8 sums: two neighbours in the row `lane / 4`, and the two that lie 8 rows below.
using Sums = float[4];

template <bool kIsTransposed = false>
__device__ inline Square load_square(unsigned address) {
  Square x{};
  if (kIsTransposed) {
    FROM_AMPERE("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(x.pairs[0]),
                "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3]) : "r"(address));
  } else {
    FROM_AMPERE("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(x.pairs[0]), "=r"(x.pairs[1]),
                "=r"(x.pairs[2]), "=r"(x.pairs[3]) : "r"(address));
  }
  return x;
}

// To two neighbouring blocks of sums.
__device__ inline void add_product(Sums* sums, const Square& a, const Square& b) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    FROM_AMPERE(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};" : "+f"(sums[i][0]),
        "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3]) : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]),
        "r"(a.pairs[3]), "r"(b.pairs[2 * i]), "r"(b.pairs[2 * i + 1]));
  }
}

}  // namespace torch2trt
