// The labels of resized scores, without the resized scores.
#include "leaders.cuh"
#include "samplers.cuh"

namespace torch2trt {
namespace {

constexpr int kThreads = 128, kPixelThreads = 256;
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

template <typename T, typename Sampler>
__global__ void __launch_bounds__(kPixelThreads) label_pixels(const T* scores, int32_t* labels, int classes,
                                                              unsigned blocks_per_image, Geometry g, Contest contest) {
  unsigned image = blockIdx.x / blocks_per_image,
           pixel = (blockIdx.x - image * blocks_per_image) * kPixelThreads + threadIdx.x;
  if (pixel >= g.target_pixels()) return;
  labels[image * g.target_pixels() + pixel] =
      label_at<T, Sampler>(scores + g.source_pixels() * classes * image, classes, g, contest, g.pixel(pixel));
}

// Bilinear enlargement goes by bands: band n has the target rows that lie between the source rows n - 1 and n.
struct Bands {
  float rows_per_band;
  int share_bits;  // a band's rows are shared out among 2^share_bits blocks
  int span;        // the most source columns that a block reads
  int chunk;       // the classes that it holds at a time

  // In pairs of scores. An odd number of 16-byte words keeps neighbouring columns in different banks.
  __host__ __device__ int pitch() const { return chunk + 2; }

  __device__ int first_row(const Axis& y, int band) const {
    float edge = band - 1, guess = y.is_aligned ? edge * rows_per_band : (edge + 0.5f) * rows_per_band - 0.5f;
    int row = __float2int_rn(fminf(guess, y.target));  // the answer is this or the next
    row += y.coordinate(row) < edge;
    return band == 0 ? 0 : band > y.source ? y.target : min(max(row, 0), y.target);
  }
};

// Copies `count` classes of two source rows to tile[column][class]. The last class also fills the padding, where it
// cannot win.
template <int kInFlight, typename T>
__device__ void stage(const T* above, const T* below, int plane, int columns, int count, int pitch, float2* tile) {
  int teams = __fdividef(kThreads + 0.5f, columns), team = __fdividef(threadIdx.x + 0.5f, columns);
  int column = threadIdx.x - team * columns, padded = count + count % 2;
  above += column, below += column;
  asm("" : "+l"(above), "+l"(below));  // or the compiler takes these sums apart again, and redoes them for each load
  for (int first = team; first < padded && team < teams; first += kInFlight * teams) {
    float2 scores[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      size_t offset = size_t(unsigned(min(first + i * teams, count - 1))) * unsigned(plane);
      scores[i] = {load(above + offset), load(below + offset)};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * teams < padded) tile[column * pitch + first + i * teams] = scores[i];
    }
  }
}

// A thread takes up to kRows pixels of one column and band, which share both blends along the width. The few pixels
// that are left in doubt are done again one by one.
template <typename T, typename Leaders, int kRows, bool kHasSoftmax>
__global__ void __launch_bounds__(kThreads)
    label_bands(const T* scores, int32_t* labels, int classes, Bands bands, Geometry g, Contest contest) {
  extern __shared__ float4 tile[];
  int image = blockIdx.z >> bands.share_bits, share = blockIdx.z - (image << bands.share_bits);
  int row = bands.first_row(g.y, blockIdx.y) + share * kRows, end = bands.first_row(g.y, blockIdx.y + 1);
  int plane = g.y.source * g.x.source, column = blockIdx.x * kThreads + threadIdx.x;
  scores += int64_t(plane * classes) * image;
  labels += int64_t(g.y.target * g.x.target) * image + column;
  LinearTaps x(g.x, min(column, g.x.target - 1), 1);
  int left = LinearTaps(g.x, blockIdx.x * kThreads, 1).low, columns = min(bands.span, g.x.source - left);
  const float4 *low = tile + (x.low - left) * (bands.pitch() / 2), *high = tile + (x.high - left) * (bands.pitch() / 2);
  float sign = contest.largest ? 1 : -1;
  x.low_weight *= sign, x.high_weight *= sign;

  for (; row < end; row += kRows << bands.share_bits) {
    LinearTaps y[kRows] = {LinearTaps(g.y, row, g.x.source)};
#pragma unroll
    for (int i = 1; i < kRows; ++i) y[i].set_weights(fmaxf(g.y.coordinate(row + i), 0.0f), max(int(blockIdx.y) - 1, 0));
    Leaders leaders[kRows / 2];
    auto offer = [&](float above, float below, int label) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
        leaders[i / 2].offer(y[i].blend(above, below), y[i + 1].blend(above, below), label);
      }
    };
    for (int first = 0; first < classes; first += bands.chunk) {
      int count = min(bands.chunk, classes - first);
      const T* corner = scores + (first * plane + left);
      __syncthreads();
      stage<kRows == 8 ? 4 : 8>(corner + y[0].low, corner + y[0].high, plane, columns, count, bands.pitch(),
                                reinterpret_cast<float2*>(tile));
      __syncthreads();
#pragma unroll 2
      for (int pair = 0; pair < (count + 1) / 2; ++pair) {
        float4 a = low[pair], b = high[pair];
        offer(x.blend(a.x, b.x), x.blend(a.y, b.y), first + 2 * pair);
        offer(x.blend(a.z, b.z), x.blend(a.w, b.w), first + 2 * pair + 1);
      }
    }
    unsigned doubtful = 0;
    int rows = column < g.x.target ? min(end - row, kRows) : 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Leaders& pair = leaders[i / 2];
      float best = pair.best(i % 2);
      bool is_sure = kHasSoftmax ? survives_softmax(best, pair.before(i % 2), classes, contest) : best == best;
      doubtful |= unsigned(!is_sure) << i;
      if (i < rows) labels[(row + i) * g.x.target] = pair.label(i % 2);
    }
    for (doubtful &= (1 << rows) - 1; doubtful; doubtful &= doubtful - 1) {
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
  bool is_enlargement = g.y.step > 1.0f / kLargestGridAxis && g.y.step < 1 && g.x.step < 0.95f;
  bool fits = std::max({g.y.target, g.y.source, g.x.target}) < kLargestGridAxis && classes <= kMostPackedClasses &&
              g.source_pixels() * classes <= INT32_MAX;
  if (g.filter != Filter::kLinear || g.rank != 2 || !is_enlargement || !fits) return false;
  Bands bands{1 / g.y.step};
  int rows = bands.rows_per_band > 6 ? 8 : bands.rows_per_band > 2.5f ? 4 : 2;
  while (rows > 2 && batch * g.target_pixels() / rows < kEnoughThreads) rows /= 2;
  bands.share_bits = ceil_log2(ceil_div(std::min<int>(std::ceil(bands.rows_per_band), g.y.target), rows));
  bands.span = std::min(int((kThreads - 1) * g.x.step + 0.1f) + 3, g.x.source);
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

template <typename T, typename Leaders>
cudaError_t launch(const void* data, int64_t batch, int classes, const Geometry& g, const Contest& contest,
                   int32_t* labels, cudaStream_t stream) {
  auto scores = static_cast<const T*>(data);
  int64_t blocks_per_image = ceil_div(g.target_pixels(), kPixelThreads);
  bool is_launched =
      launch_bands<T, Leaders>(scores, batch, classes, g, contest, labels, stream) ||
      with_bit_exact_sampler(g, [&](auto sampler) {
        label_pixels<T, typename decltype(sampler)::type><<<batch * blocks_per_image, kPixelThreads, 0, stream>>>(
            scores, labels, classes, blocks_per_image, g, contest);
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
