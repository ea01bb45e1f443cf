// The labels of resized scores, without the resized scores.
#include "leaders.cuh"
#include "samplers.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 128;
constexpr int kLargestGridAxis = 65535;
constexpr int kEnoughThreads = 1 << 15;

// Whether a softmax cannot round an earlier class into a tie with the best, nor turn them all into NaN.
__device__ bool survives_softmax(float best, float before, int classes, const Contest& contest) {
  // The best probability is at least 1 / classes. Each margin is twice the gap that one unit of it can hide.
  float unit = contest.rounds_softmax ? 0x1p-10f : 0x1p-21f;
  float margin = unit * (contest.softmax == Softmax::kLog ? 32 : 2 * (1 + (classes >> 14)));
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

template <typename T, typename Sampler>
__global__ void __launch_bounds__(kThreads)
    label_pixels(const T* scores, int32_t* labels, int classes, unsigned blocks_per_image, Geometry g, Contest contest) {
  unsigned image = blockIdx.x / blocks_per_image, pixel = (blockIdx.x - image * blocks_per_image) * kThreads + threadIdx.x;
  if (pixel >= g.target_pixels()) return;
  labels[image * g.target_pixels() + pixel] =
      label_at<T, Sampler>(scores + g.source_pixels() * classes * image, classes, g, contest, g.pixel(pixel));
}

// Band n has the target rows that lie between the source rows n - 1 and n.
__device__ int first_row_of_band(const Axis& y, float rows_per_band, int band) {
  if (band == 0 || band > y.source) return band ? y.target : 0;
  float edge = band - 1, guess = y.is_aligned ? edge * rows_per_band : (edge + 0.5f) * rows_per_band - 0.5f;
  int row = min(max(int(ceilf(guess)), 0), y.target);
  while (row > 0 && y.coordinate(row - 1) >= edge) --row;
  while (row < y.target && y.coordinate(row) < edge) ++row;
  return row;
}

// Bilinear enlargement. A thread takes up to kRows pixels of one column and band, which share their loads and both
// blends along the width. The few pixels that are left in doubt are done again one by one.
template <typename T, typename Leaders, int kRows, bool kHasSoftmax>
__global__ void __launch_bounds__(kThreads) label_bands(const T* scores, int32_t* labels, int classes, int shares,
                                                        float rows_per_band, Geometry g, Contest contest) {
  int column = blockIdx.x * kThreads + threadIdx.x, band = blockIdx.y / shares, share = blockIdx.y - band * shares;
  if (column >= g.x.target) return;
  const int plane = g.y.source * g.x.source;
  scores += int64_t(plane) * classes * blockIdx.z;
  labels += g.target_pixels() * blockIdx.z + column;
  LinearTaps x(g.x, column, 1);
  int end = first_row_of_band(g.y, rows_per_band, band + 1);
  for (int row = first_row_of_band(g.y, rows_per_band, band) + share * kRows; row < end; row += shares * kRows) {
    LinearTaps y[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      y[i] = LinearTaps(g.y, row + i, g.x.source);
      if (!contest.largest) y[i].low_weight *= -1, y[i].high_weight *= -1;
    }
    Leaders leaders[kRows / 2];
    const T* corners[] = {scores + (y[0].low + x.low), scores + (y[0].low + x.high), scores + (y[0].high + x.low),
                          scores + (y[0].high + x.high)};
#pragma unroll 8
    for (int label = 0; label < classes; ++label) {
      auto corner = [&](int i) { return load(corners[i] + int64_t(label) * plane); };
      float above = x.blend(corner(0), corner(1)), below = x.blend(corner(2), corner(3));
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
        leaders[i / 2].offer(y[i].blend(above, below), y[i + 1].blend(above, below), label);
      }
    }
    unsigned doubtful = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row + i >= end) break;
      const Leaders& pair = leaders[i / 2];
      float best = pair.best(i % 2);
      bool is_sure = kHasSoftmax ? survives_softmax(best, pair.before(i % 2), classes, contest) : best == best;
      doubtful |= unsigned(!is_sure) << i;
      labels[(row + i) * g.x.target] = pair.label(i % 2);
    }
    for (; doubtful; doubtful &= doubtful - 1) {
      int at = row + __ffs(doubtful) - 1;
      labels[at * g.x.target] = label_at<T, Linear<2>>(scores, classes, g, contest, {0, at, column});
    }
  }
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
                  int32_t* labels, cudaStream_t stream) {
  if (g.filter != Filter::kLinear || g.rank != 2 || !(g.y.step > 0 && g.y.step < 1)) return false;
  float rows_per_band = 1 / g.y.step;
  int rows = rows_per_band > 6 ? 8 : rows_per_band > 2.5f ? 4 : 2;
  while (rows > 2 && batch * g.target_pixels() / rows < kEnoughThreads) rows /= 2;
  int64_t shares = ceil_div(int64_t(std::min(std::ceil(rows_per_band), float(g.y.target))), rows);
  int64_t height = shares * (int64_t(g.y.source) + 1);
  if (std::max(height, batch) > kLargestGridAxis || classes > kMostPackedClasses) return false;
  auto kernel = contest.softmax == Softmax::kNone ? band_kernel<T, Leaders, false>(rows)
                                                  : band_kernel<T, Leaders, true>(rows);
  kernel<<<dim3(ceil_div(g.x.target, kThreads), height, batch), kThreads, 0, stream>>>(
      scores, labels, classes, shares, rows_per_band, g, contest);
  return true;
}

template <typename T, typename Leaders>
cudaError_t launch(const void* data, int64_t batch, int classes, const Geometry& g, const Contest& contest,
                   int32_t* labels, cudaStream_t stream) {
  auto scores = static_cast<const T*>(data);
  int64_t blocks_per_image = ceil_div(g.target_pixels(), kThreads);
  bool is_launched = launch_bands<T, Leaders>(scores, batch, classes, g, contest, labels, stream) ||
                     with_bit_exact_sampler(g, [&](auto sampler) {
                       label_pixels<T, typename decltype(sampler)::type>
                           <<<batch * blocks_per_image, kThreads, 0, stream>>>(scores, labels, classes,
                                                                               blocks_per_image, g, contest);
                     });
  return is_launched ? cudaGetLastError() : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t resize_argmax(Scalar scalar, const void* scores, int64_t batch, int32_t classes, const Resize& resize,
                          const Contest& contest, int32_t* labels, cudaStream_t stream) {
  Geometry g(resize);
  if (batch * g.target_pixels() == 0) return cudaSuccess;
  bool is_half = scalar == Scalar::kHalf;
  if (!g.is_addressable() || classes < 1 || (contest.rounds_scores && !is_half)) return cudaErrorInvalidValue;
  auto chosen = contest.rounds_scores ? launch<__half, HalfLeaders>
                : is_half             ? launch<__half, FloatLeaders<false>>
                                      : launch<float, FloatLeaders<false>>;
  return chosen(scores, batch, classes, g, contest, labels, stream);
}

}  // namespace torch2trt
