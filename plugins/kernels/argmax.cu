// argmax and argmin along any axis, in one read of the scores.
#include "numbers.cuh"

namespace torch2trt {
namespace {

constexpr int kWarpBits = 5, kUsualBlockBits = 8, kLargestBlockBits = 10;
constexpr int64_t kEnoughThreads = 1 << 16, kFullGpu = 1 << 18, kLeastPacked = 1 << 20;
constexpr int kPackWidth = 4;
static_assert((2 * kEnoughThreads >> (kLargestBlockBits - kWarpBits)) * kPackWidth * sizeof(Key) <= kArgmaxWorkspace,
              "");

// A team of threads takes 2^column_bits neighbouring columns, with 2^lane_bits threads along each. Where that leaves
// the GPU idle, each column is also split among blocks, and a second launch compares their results.
struct Layout {
  int64_t inner, teams;
  unsigned teams_per_slab;
  int length, column_bits, lane_bits, splits = 1;

  Layout(int64_t outer, int length, int64_t inner) : inner(inner), length(length) {
    column_bits = std::min(ceil_log2(inner), kWarpBits);
    teams_per_slab = ceil_div(inner, 1 << column_bits), teams = outer * teams_per_slab;
    // Enough lanes that a warp reads neighbouring addresses.
    lane_bits = std::min(kWarpBits - column_bits, ceil_log2(ceil_div(length, 8)));
    auto is_starved = [&](int least_work) {
      return (teams << team_bits()) * splits < kEnoughThreads && (length >> lane_bits) / splits > least_work;
    };
    while (team_bits() < kLargestBlockBits && is_starved(8)) ++lane_bits;
    // Long columns also need enough loads in flight to keep memory busy.
    while (team_bits() < kUsualBlockBits && teams << team_bits() < kFullGpu && length >> lane_bits > 32) ++lane_bits;
    while (is_starved(16)) splits *= 2;
  }

  __host__ __device__ int team_bits() const { return column_bits + lane_bits; }
};

// Neighbours in memory that are loaded at once. They are columns, or if `kIsInRow`, places along the one column.
template <typename T, int kWidth, bool kIsInRow>
struct alignas(kWidth * sizeof(T)) Pack {
  static constexpr int kColumns = kIsInRow ? 1 : kWidth;
  T items[kWidth];
};

template <typename T, int kWidth, bool kIsInRow>
__device__ void scan(const Pack<T, kWidth, kIsInRow>* column, unsigned first, unsigned step, const Layout& layout,
                     bool largest, Key* keys) {
  constexpr int kInFlight = kWidth * sizeof(T) < 16 ? 8 : 4;
  float best[kWidth], sign = largest ? 1 : -1;
  unsigned leader[kWidth], last = layout.length - 1;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) best[j] = -INFINITY, leader[j] = first;
  for (unsigned at = first; at <= last; at += kInFlight * step) {
    Pack<T, kWidth, kIsInRow> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) packs[i] = column[size_t(min(at + i * step, last)) * unsigned(layout.inner)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        float score = sign * float(packs[i].items[j]);
        if (overtakes(score, best[j])) best[j] = score, leader[j] = min(at + i * step, last);
      }
    }
  }
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    Key& key = keys[kIsInRow ? 0 : j];
    key = max(key, Key(rank_of(best[j], true)) << 32 | ~(kIsInRow ? leader[j] * kWidth + j : leader[j]));
  }
}

using Partial = Pack<Key, 1, false>;

__device__ void scan(const Partial* column, int first, int step, const Layout& layout, bool, Key* keys) {
  for (int at = first; at < layout.length; at += step) *keys = max(*keys, *column[at * layout.inner].items);
}

// The layout counts packs.
template <typename P>
__global__ void __launch_bounds__(1 << kLargestBlockBits)
    find_best(const P* scores, Layout layout, bool largest, Key* partial, Indices indices) {
  extern __shared__ Key shared[];
  int columns = 1 << layout.column_bits, lanes = 1 << layout.lane_bits;
  int lane = threadIdx.x >> layout.column_bits & (lanes - 1), first = blockIdx.y * lanes + lane;
  unsigned team = blockIdx.x * (blockDim.x >> layout.team_bits()) + (threadIdx.x >> layout.team_bits());
  int64_t slab = team / layout.teams_per_slab;
  int64_t column = (team - slab * layout.teams_per_slab) * columns + (threadIdx.x & (columns - 1));
  bool is_real = team < layout.teams && column < layout.inner;
  Key keys[P::kColumns] = {};
  if (is_real && first < layout.length) {
    scan(scores + slab * layout.length * layout.inner + column, first, layout.splits * lanes, layout, largest, keys);
  }
  for (int half = lanes / 2; half; half /= 2) {
#pragma unroll
    for (int j = 0; j < P::kColumns; ++j) {
      if (lane >= half && lane < 2 * half) shared[j * blockDim.x + threadIdx.x] = keys[j];
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < P::kColumns; ++j) {
      if (lane < half) keys[j] = max(keys[j], shared[j * blockDim.x + threadIdx.x + half * columns]);
    }
  }
  if (!is_real || lane) return;
  int64_t place = ((slab * layout.splits + blockIdx.y) * layout.inner + column) * P::kColumns;
#pragma unroll
  for (int j = 0; j < P::kColumns; ++j) {
    if (layout.splits > 1) {
      partial[place + j] = keys[j];
    } else {
      store(indices, place + j, ~unsigned(keys[j]));
    }
  }
}

template <typename P>
void launch(const void* scores, int64_t outer, int length, int64_t inner, bool largest, Key* partial, Indices indices,
            cudaStream_t stream) {
  Layout layout(outer, length, inner);
  int threads = 1 << std::max(layout.team_bits(), kUsualBlockBits);
  dim3 blocks(ceil_div(layout.teams, threads >> layout.team_bits()), layout.splits);
  find_best<<<blocks, threads, threads * P::kColumns * sizeof(Key), stream>>>(static_cast<const P*>(scores), layout,
                                                                              largest, partial, indices);
  if (layout.splits == 1) return;
  launch<Partial>(partial, outer, layout.splits, inner * P::kColumns, largest, nullptr, indices, stream);
}

}  // namespace

cudaError_t argmax(Scalar scalar, const void* scores, int64_t outer, int32_t length, int64_t inner, bool largest,
                   Indices indices, void* workspace, cudaStream_t stream) {
  if (outer * inner == 0) return cudaSuccess;
  if (length < 1 || outer * inner > INT32_MAX) return cudaErrorInvalidValue;
  return with_scalar(scalar, [&](auto type) {
    using T = typename decltype(type)::type;
    auto partial = static_cast<Key*>(workspace);
    bool may_pack = uintptr_t(scores) % (kPackWidth * sizeof(T)) == 0 && outer * length * inner >= kLeastPacked;
    if (may_pack && inner % kPackWidth == 0) {
      launch<Pack<T, kPackWidth, false>>(scores, outer, length, inner / kPackWidth, largest, partial, indices, stream);
    } else if (may_pack && inner == 1 && length % kPackWidth == 0) {
      launch<Pack<T, kPackWidth, true>>(scores, outer, length / kPackWidth, 1, largest, partial, indices, stream);
    } else {
      launch<Pack<T, 1, false>>(scores, outer, length, inner, largest, partial, indices, stream);
    }
  });
}

}  // namespace torch2trt
