// The label of one resized pixel, and the kernels that label a bilinear enlargement by bands.
#pragma once

#include "leaders.cuh"
#include "samplers.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 128;
constexpr int kClassStep = 4, kTileBytes = 24 << 10;
constexpr int kLargestGridAxis = 65535;
constexpr int kEnoughThreads = 1 << 15;

// Whether a softmax cannot round an earlier class into a tie with the best, nor turn them all into NaN.
__device__ bool survives_softmax(float best, float before, int classes, const Contest& contest) {
  // The best probability is at least 1 / classes, which bounds its logarithm and how far half makes it subnormal.
  float unit = contest.rounds_softmax ? 0x1.2p-10f : 0x1p-20f;
  float margin = unit * (contest.softmax == Softmax::kLog ? 32 - __clz(classes) : 1 + (classes >> 14));
  return isfinite(best) && best - before > margin;
}

template <typename T, typename Sampler>
__device__ int label_at(const T* scores, int classes, const Geometry& g, const Contest& contest, Pixel pixel) {
  Sampler sample(g, pixel);
  auto score_of = [&](int label) {
    float score = sample(scores + label * g.source_pixels());
    score = contest.rounds_scores ? rounded_to_half(score) : score;
    return contest.largest ? score : -score;
  };
  float best = -INFINITY, before = -INFINITY;
  int leader = 0;
#pragma unroll 4
  for (int label = 0; label < classes; ++label) {
    float score = score_of(label);
    if (overtakes(score, best)) before = best, best = score, leader = label;
  }
  if (contest.softmax == Softmax::kNone || survives_softmax(best, before, classes, contest)) return leader;
  if (!isfinite(best)) return 0;

  float sum = 0;
#pragma unroll 4
  for (int label = 0; label < classes; ++label) sum = __fadd_rn(sum, expf(score_of(label) - best));
  auto softmax = [&](float score) {
    float result = contest.softmax == Softmax::kLog ? __fsub_rn(score - best, logf(sum)) : expf(score - best) / sum;
    return contest.rounds_softmax ? rounded_to_half(result) : result;
  };
  float highest = softmax(best);
  if (softmax(before) < highest) return leader;
  for (int label = 0; label < leader; ++label) {
    if (softmax(score_of(label)) >= highest) return label;
  }
  return leader;
}

// Bilinear enlargement goes by bands: band n has the target rows that lie between the source rows n - 1 and n.
struct Bands {
  float rows_per_band;
  int share_bits;           // a band's rows are shared out among 2^share_bits blocks
  int span;                 // the most source columns that a block reads
  int chunk;                // the classes that it holds at a time
  int teams, inverse_span;  // its threads load in teams of `span`; the inverse is in units of 2^-16
  int64_t team_stride;

  // In pairs of scores. An odd number of 16-byte words keeps neighbouring columns in different banks.
  __host__ __device__ unsigned pitch() const { return chunk + 2; }

  __device__ int first_row(const Axis& y, int band) const {
    float edge = band - 1, guess = y.is_aligned ? edge * rows_per_band : (edge + 0.5f) * rows_per_band - 0.5f;
    int row = __float2int_rn(fminf(guess, y.target));  // the answer is this or the next
    row += y.coordinate(row) < edge;
    return band == 0 ? 0 : band > y.source ? y.target : min(max(row, 0), y.target);
  }
};

int longest_band(const Axis& y) {
  int longest = 0;
  for (int row = 0, start = 0, edge = 0; row < y.target; ++row) {
    for (; edge < y.source && y.coordinate(row) >= edge; ++edge) start = row;
    longest = std::max(longest, row - start + 1);
  }
  return longest;
}

// Copies `count` classes of a source row, and of the one `down` from it, to tile[column][class].
template <int kInFlight, typename T>
__device__ void stage(const T* row, int down, int plane, int columns, int count, const Bands& bands, float2* tile) {
  int team = threadIdx.x * bands.inverse_span >> 16, column = threadIdx.x - team * bands.span, teams = bands.teams;
  if (team >= teams || column >= columns) return;
  row += int64_t(team) * plane + column, tile += column * bands.pitch() + team;
#pragma unroll 1
  for (int left = count - team; left > 0; left -= kInFlight * teams) {
    T above[kInFlight], below[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, row += bands.team_stride) {
      if (i * teams < left) above[i] = __ldg(row), below[i] = __ldg(row + down);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, tile += teams) {
      if (i * teams < left) *tile = {float(above[i]), float(below[i])};
    }
  }
}

// Not inlined, so that it costs the usual path no registers.
template <typename T>
__device__ __noinline__ void settle(unsigned rows, int first_row, int column, const T* scores, Indices labels,
                                    int classes, Geometry g, Contest contest) {
  for (; rows; rows &= rows - 1) {
    int row = first_row + __ffs(rows) - 1;
    store(labels, row * g.x.target + column, label_at<T, Linear<2>>(scores, classes, g, contest, {0, row, column}));
  }
}

// A thread takes up to kRows pixels of one column and band, which share both blends along the width. The few pixels
// that are left in doubt are done again one by one.
template <typename T, typename Leaders, int kRows, bool kHasSoftmax>
__global__ void __launch_bounds__(kThreads)
    label_bands(const T* scores, Indices labels, int classes, Bands bands, Geometry g, Contest contest) {
  extern __shared__ float4 tile[];
  int band = blockIdx.y, image = blockIdx.z >> bands.share_bits, share = blockIdx.z - (image << bands.share_bits);
  int row = bands.first_row(g.y, band) + share * kRows, rows = bands.first_row(g.y, band + 1) - row;
  if (rows <= 0) return;
  int plane = g.y.source * g.x.source, column = blockIdx.x * kThreads + threadIdx.x, top = max(band - 1, 0);
  scores += int64_t(plane * classes) * image;
  labels = labels + int64_t(g.y.target * g.x.target) * image;

  LinearTaps x(g.x, min(column, g.x.target - 1), 1), y[kRows];
  if (!contest.largest) x.low_weight = -x.low_weight, x.high_weight = -x.high_weight;
#pragma unroll
  for (int i = 0; i < kRows; ++i) y[i].set_weights(fmaxf(g.y.coordinate(row + i), 0.0f), top);
  Leaders leaders[kRows / 2];
  auto offer = [&](float above, float below, int label) {
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      leaders[i / 2].offer(y[i].blend(above, below), y[i + 1].blend(above, below), label);
    }
  };

  int left = LinearTaps(g.x, blockIdx.x * kThreads, 1).low, down = top + 1 < g.y.source ? g.x.source : 0;
  const float4 *low = tile + (x.low - left) * (bands.pitch() / 2), *high = tile + (x.high - left) * (bands.pitch() / 2);
#pragma unroll 1
  for (int first = 0; first < classes; first += bands.chunk) {
    int count = min(bands.chunk, classes - first), pairs = count >> 1;
    if (first) __syncthreads();
    stage<kRows == 8 ? 4 : 8>(scores + (first * plane + top * g.x.source + left), down, plane, g.x.source - left, count,
                              bands, reinterpret_cast<float2*>(tile));
    __syncthreads();
#pragma unroll 4
    for (int pair = 0; pair < pairs; ++pair) {
      float4 a = low[pair], b = high[pair];
      offer(x.blend(a.x, b.x), x.blend(a.y, b.y), first + 2 * pair);
      offer(x.blend(a.z, b.z), x.blend(a.w, b.w), first + 2 * pair + 1);
    }
    if (count & 1) offer(x.blend(low[pairs].x, high[pairs].x), x.blend(low[pairs].y, high[pairs].y), classes - 1);
  }

  if (column >= g.x.target) return;
  int place = row * g.x.target + column;
  unsigned doubtful = 0;
#pragma unroll
  for (int i = 0; i < kRows && i < rows; ++i, place += g.x.target) {
    const Leaders& pair = leaders[i / 2];
    float best = pair.best(i % 2);
    bool is_sure = kHasSoftmax ? survives_softmax(best, pair.before(i % 2), classes, contest) : best == best;
    if (!is_sure) doubtful |= 1 << i;
    store(labels, place, pair.label(i % 2));
  }
  if (doubtful) settle(doubtful, row, column, scores, labels, classes, g, contest);
}

template <typename T, typename Leaders, bool kHasSoftmax>
auto band_kernel(int rows) {
  return rows == 8   ? label_bands<T, Leaders, 8, kHasSoftmax>
         : rows == 4 ? label_bands<T, Leaders, 4, kHasSoftmax>
                     : label_bands<T, Leaders, 2, kHasSoftmax>;
}

// Returns false where bands do not suit.
template <typename T, typename Leaders>
bool launch_bands(const T* scores, int64_t batch, int classes, const Geometry& g, const Contest& contest,
                  Indices labels, cudaStream_t stream) {
  bool is_enlargement = g.y.step > 1.0f / kLargestGridAxis && g.y.step < 1 && g.x.step < 0.95f;
  bool fits = std::max({g.y.target, g.y.source, g.x.target}) < kLargestGridAxis && classes <= kMostPackedClasses &&
              g.source_pixels() * classes <= INT32_MAX;
  if (g.filter != Filter::kLinear || g.rank != 2 || !is_enlargement || !fits) return false;
  Bands bands{1 / g.y.step};
  int rows = bands.rows_per_band > 6 ? 8 : bands.rows_per_band > 2.5f ? 4 : 2;
  while (rows > 2 && batch * g.target_pixels() / rows < kEnoughThreads) rows /= 2;
  bands.share_bits = ceil_log2(ceil_div(longest_band(g.y), rows));
  bands.span = std::min(int((kThreads - 1) * g.x.step + 0.1f) + 3, g.x.source);
  bands.teams = kThreads / bands.span, bands.inverse_span = ceil_div(1 << 16, bands.span);
  bands.team_stride = bands.teams * g.source_pixels();
  int chunks = ceil_div(classes, (kTileBytes / int(sizeof(float2)) / bands.span - 2) & -kClassStep);
  bands.chunk = ceil_div(ceil_div(classes, chunks), kClassStep) * kClassStep;
  if (batch << bands.share_bits > kLargestGridAxis) return false;
  auto kernel =
      contest.softmax == Softmax::kNone ? band_kernel<T, Leaders, false>(rows) : band_kernel<T, Leaders, true>(rows);
  dim3 blocks(ceil_div(g.x.target, kThreads), g.y.source + 1, batch << bands.share_bits);
  size_t tile_bytes = bands.span * bands.pitch() * sizeof(float2);
  kernel<<<blocks, kThreads, tile_bytes, stream>>>(scores, labels, classes, bands, g, contest);
  return true;
}

}  // namespace

// The band kernels are the slowest to compile, so each form for half scores has a file, and so a core, of its own.
template <typename T>
using BandLauncher = bool(const T*, int64_t, int, const Geometry&, const Contest&, Indices, cudaStream_t);
extern BandLauncher<__half>* const launch_half_bands;
extern BandLauncher<__half>* const launch_rounded_bands;

}  // namespace torch2trt
