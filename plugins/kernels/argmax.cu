// argmax and argmin along any axis, in one read of the scores.
#include "numbers.cuh"

namespace torch2trt {
namespace {

constexpr int kWarpBits = 5, kUsualBlockBits = 8, kLargestBlockBits = 10;
constexpr int64_t kEnoughThreads = 1 << 17;
static_assert((2 * kEnoughThreads >> (kLargestBlockBits - kWarpBits)) * sizeof(Key) <= kArgmaxWorkspace, "");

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
    while (is_starved(16)) splits *= 2;
  }

  __host__ __device__ int team_bits() const { return column_bits + lane_bits; }
};

template <typename T>
__device__ Key best_key(const T* column, int first, int step, const Layout& layout, bool largest) {
  if (first >= layout.length) return 0;
  float best = -INFINITY, sign = largest ? 1 : -1;
  unsigned leader = first;
#pragma unroll 8
  for (unsigned at = first; at < layout.length; at += step) {
    float score = sign * load(column + at * layout.inner);
    if (overtakes(score, best)) best = score, leader = at;
  }
  return Key(rank_of(best, true)) << 32 | ~leader;
}

__device__ Key best_key(const Key* column, int first, int step, const Layout& layout, bool) {
  Key best = 0;
  for (int at = first; at < layout.length; at += step) best = max(best, column[at * layout.inner]);
  return best;
}

template <typename T>
__global__ void __launch_bounds__(1 << kLargestBlockBits)
    find_best(const T* scores, Layout layout, bool largest, Key* partial, int32_t* indices) {
  extern __shared__ Key keys[];
  int columns = 1 << layout.column_bits, lanes = 1 << layout.lane_bits;
  int lane = threadIdx.x >> layout.column_bits & (lanes - 1);
  unsigned team = blockIdx.x * (blockDim.x >> layout.team_bits()) + (threadIdx.x >> layout.team_bits());
  int64_t slab = team / layout.teams_per_slab;
  int64_t column = (team - slab * layout.teams_per_slab) * columns + (threadIdx.x & (columns - 1));
  bool is_real = team < layout.teams && column < layout.inner;
  Key key = is_real ? best_key(scores + slab * layout.length * layout.inner + column, blockIdx.y * lanes + lane,
                               layout.splits * lanes, layout, largest)
                    : 0;
  for (int half = lanes / 2; half; half /= 2) {
    if (lane >= half && lane < 2 * half) keys[threadIdx.x] = key;
    __syncthreads();
    if (lane < half) key = max(key, keys[threadIdx.x + half * columns]);
  }
  if (!is_real || lane) return;
  if (layout.splits > 1) {
    partial[(slab * layout.splits + blockIdx.y) * layout.inner + column] = key;
  } else {
    indices[slab * layout.inner + column] = ~unsigned(key);
  }
}

template <typename T>
void launch(const T* scores, const Layout& layout, bool largest, Key* partial, int32_t* indices, cudaStream_t stream) {
  int threads = 1 << std::max(layout.team_bits(), kUsualBlockBits);
  dim3 blocks(ceil_div(layout.teams, threads >> layout.team_bits()), layout.splits);
  find_best<<<blocks, threads, threads * sizeof(Key), stream>>>(scores, layout, largest, partial, indices);
}

}  // namespace

cudaError_t argmax(Scalar scalar, const void* scores, int64_t outer, int32_t length, int64_t inner, bool largest,
                   int32_t* indices, void* workspace, cudaStream_t stream) {
  if (outer * inner == 0) return cudaSuccess;
  if (length < 1 || outer * inner > INT32_MAX) return cudaErrorInvalidValue;
  return with_scalar(scalar, [&](auto type) {
    Layout layout(outer, length, inner);
    auto partial = static_cast<Key*>(workspace);
    launch(static_cast<const typename decltype(type)::type*>(scores), layout, largest, partial, indices, stream);
    if (layout.splits > 1) launch<Key>(partial, Layout(outer, layout.splits, inner), largest, nullptr, indices, stream);
  });
}

}  // namespace torch2trt
