// Attention that never stores its scores. A warp has 16 queries, and rescales their sums whenever a larger score comes.
#include "tensor_cores.cuh"

namespace torch2trt {
namespace {

constexpr int kTokens = 64, kThreads = 32 * kTokens / 16;  // a block's queries, and a stage's keys

// One head's part of some tokens, with zeros past the last token and past the head's depth.
template <int kDepth>
__device__ void load_tokens(SharedRows<kDepth> to, const Channels& x, int depth, int head, int first, int end) {
  int eight = threadIdx.x % (kDepth / 8);
  auto start = static_cast<const __half*>(x.data) + (first * x.pitch + head * depth + 8 * eight);
#pragma unroll
  for (int i = 0; i < kTokens * kDepth / 8 / kThreads; ++i) {
    int row = (i * kThreads + threadIdx.x) / (kDepth / 8);
    bool exists = first + row < end && 8 * eight < depth;
    start_copy(to.address + to.place(row, eight), start + unsigned(row * x.pitch), exists);
  }
}

// Four neighbouring lanes share a row of sums.
template <typename Combine>
__device__ float over_the_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

// Takes a row's sums to a new largest score. Gives what is to be subtracted from scores.
template <int kDepth>
__device__ float rescale(Sums* results, int row, float& total, float& largest, float most) {
  float base = most == -INFINITY ? 0 : most, shrinking = exponential(largest - base);
  largest = most, total *= shrinking;
#pragma unroll
  for (int n = 0; n < kDepth / 4; ++n) results[n / 2][2 * row + n % 2] *= shrinking;
  return base;
}

// Leaves the sums of `kSlices` neighbouring warps with the first of them.
template <int kDepth, int kSlices>
__device__ void join_slices(Sums* results, float* totals, float* largest) {
  auto kept = reinterpret_cast<float4(*)[kThreads]>(shared_memory);
  __syncthreads();
  kept[kDepth / 8][threadIdx.x] = {largest[0], largest[1], totals[0], totals[1]};
#pragma unroll
  for (int j = 0; j < kDepth / 8; ++j)
    kept[j][threadIdx.x] = {results[j][0], results[j][1], results[j][2], results[j][3]};
  __syncthreads();
  if (threadIdx.x / 32 % kSlices) return;
#pragma unroll
  for (int slice = 1; slice < kSlices; ++slice) {
    float4 other = kept[kDepth / 8][threadIdx.x + 32 * slice];
    float upper = exponential(other.x - rescale<kDepth>(results, 0, totals[0], largest[0], fmaxf(largest[0], other.x)));
    float lower = exponential(other.y - rescale<kDepth>(results, 1, totals[1], largest[1], fmaxf(largest[1], other.y)));
    totals[0] += upper * other.z, totals[1] += lower * other.w;
#pragma unroll
    for (int j = 0; j < kDepth / 8; ++j) {
      float4 part = kept[j][threadIdx.x + 32 * slice];
      results[j][0] += upper * part.x, results[j][1] += upper * part.y;
      results[j][2] += lower * part.z, results[j][3] += lower * part.w;
    }
  }
}

// With several `kSlices`, a block has fewer queries and all the keys at once, a stage's worth for each warp.
template <int kDepth, int kSlices>
__global__ __launch_bounds__(kThreads) void attend(Attention a) {
  constexpr int kQueries = kTokens / kSlices, kStages = kSlices > 2 ? kSlices : 2;
  int depth = a.query.count / a.heads, value_depth = a.value.count / a.heads;
  int tiles = (a.queries + kQueries - 1) / kQueries, first_query = blockIdx.x % tiles * kQueries;
  int head = blockIdx.x / tiles % a.heads, item = blockIdx.x / tiles / a.heads;
  int lane = threadIdx.x % 32, slice = threadIdx.x / 32 % kSlices, warp_row = threadIdx.x / 32 / kSlices * 16;
  int own_query = first_query + warp_row + lane / 4;

  SharedRows<kDepth> queries;
  unsigned in_rows = queries.lane_in_rows(0, 0), in_columns = queries.lane_in_columns(0, 0);
  auto keys_from = [&](int first) { return queries.from(kTokens + first / kTokens % kStages * 2 * kTokens); };
  auto load = [&](int first) {
    if (kSlices > 1 || first < a.keys) {
      int start = item * a.keys + first, end = (item + 1) * a.keys;
      load_tokens(keys_from(first), a.key, depth, head, start, end);
      load_tokens(keys_from(first).from(kTokens), a.value, value_depth, head, start, end);
    }
    end_stage();
  };
  await_inputs();
  load_tokens(queries, a.query, depth, head, item * a.queries + first_query,
              item * a.queries + min(a.queries, first_query + kQueries));
#pragma unroll
  for (int stage = 0; stage < kSlices; ++stage) load(stage * kTokens);

  Sums results[kDepth / 8] = {};
  float largest[2] = {-INFINITY, -INFINITY}, totals[2] = {};
  for (int first = slice * kTokens; kSlices > 1 || first < a.keys; first += kTokens) {
    Sums scores[kTokens / 8] = {}, biases[kTokens / 8] = {};
    if (int own_key = first + lane % 4 * 2; a.bias || first + kTokens > a.keys) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int32_t* strides = a.bias_strides;
        int place = item * strides[0] + head * strides[1] + min(own_query + 8 * row, a.queries - 1) * strides[2];
#pragma unroll
        for (int n = 0; n < kTokens / 4; ++n) {
          int key = own_key + n / 2 * 8 + n % 2;
          biases[n / 2][2 * row + n % 2] = key >= a.keys ? -INFINITY : a.bias ? a.bias[place + key * strides[3]] : 0;
        }
      }
    }
    await_stages<0>();
    if (kSlices == 1) load(first + kTokens);
    auto keys = keys_from(first), values = keys.from(kTokens);
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      Square query = load_square(queries.from(warp_row).square(in_rows, 0, step));
#pragma unroll
      for (int j = 0; j < kTokens / 16; ++j) {
        add_product(scores + 2 * j, query, load_square(keys.square(in_columns, j, step)));
      }
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = largest[row];
#pragma unroll
      for (int n = 0; n < kTokens / 4; ++n) {
        float& score = scores[n / 2][2 * row + n % 2];
        score = score * a.scale + biases[n / 2][2 * row + n % 2], most = fmaxf(most, score);
      }
      most = over_the_row(most, [](float x, float y) { return fmaxf(x, y); });
      float base = rescale<kDepth>(results, row, totals[row], largest[row], most);
#pragma unroll
      for (int n = 0; n < kTokens / 4; ++n) {
        float& score = scores[n / 2][2 * row + n % 2];
        totals[row] += score = exponential(score - base);
      }
    }

#pragma unroll
    for (int step = 0; step < kTokens / 16; ++step) {
      const float *left = scores[2 * step], *right = scores[2 * step + 1];
      Square weights{
          {halves(left[0], left[1]), halves(left[2], left[3]), halves(right[0], right[1]), halves(right[2], right[3])}};
#pragma unroll
      for (int j = 0; j < kDepth / 16; ++j) {
        add_product(results + 2 * j, weights, load_square<true>(values.square(in_rows, step, j)));
      }
    }
    if (kSlices > 1) break;
  }
  kSlices > 1 ? join_slices<kDepth, kSlices>(results, totals, largest)
              : await_stages<0>();  // with no keys, the queries are still on their way
  if (slice) return;

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float total = over_the_row(totals[row], [](float x, float y) { return x + y; });
    float scale = total == 0 && (a.zeroes_empty_rows || a.keys == 0) ? 0 : 1 / total;
    int query = own_query + 8 * row;
    if (query >= a.queries) continue;
    auto y = static_cast<__half*>(a.y) + (item * a.queries + query) * a.value.count + head * value_depth + lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < kDepth / 8; ++j) {
      unsigned pair = halves(results[j][2 * row] * scale, results[j][2 * row + 1] * scale);
      if (8 * j < value_depth) *reinterpret_cast<unsigned*>(y + 8 * j) = pair;
    }
  }
}

// Slices pay where the GPU has room for their blocks.
template <int kDepth, int kSlices = (kDepth > 64 ? 2 : 4)>
cudaError_t attention_of_depth(const Attention& a, cudaStream_t stream) {
  int64_t blocks = ceil_div(a.queries, kTokens / kSlices) * a.heads * a.batch;
  if constexpr (kSlices > 1) {
    bool suits = a.keys <= kSlices * kTokens && 2 * a.keys > kSlices * kTokens && blocks <= 2 * multiprocessors();
    if (!suits) return attention_of_depth<kDepth, kSlices / 2>(a, stream);
  }
  int shared_bytes = (1 + 2 * std::max(kSlices, 2)) * kTokens * kDepth * sizeof(__half);
  return launch(attend<kDepth, kSlices>, blocks, kThreads, shared_bytes, a, stream);
}

}  // namespace

cudaError_t attention(const Attention& a, cudaStream_t stream) {
  int depth = std::max(a.query.count, a.value.count) / a.heads;
  if (depth > kMostDepth) return cudaErrorInvalidValue;
  auto chosen = depth <= 32 ? attention_of_depth<32> : depth <= 64 ? attention_of_depth<64> : attention_of_depth<128>;
  return chosen(a, stream);
}

}  // namespace torch2trt
