// topk for any row length and any k.
//
// Each score becomes a key that holds its index too, so no two are equal. A block finds the best k keys of a piece by
// radix selection. Pieces' winners are selected again until one piece is left, whose winners are sorted. Where k is
// too large for that, pieces are sorted whole and merged. A few from short rows are simply picked one by one.
#include "numbers.cuh"

namespace torch2trt {
namespace {

constexpr int kMostThreads = 1024, kFewItems = 4, kManyItems = 16;
constexpr int kSmallPiece = kMostThreads * kFewItems, kLargePiece = kMostThreads * kManyItems;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kWarp = 32;
constexpr int kLargestSelectedK = 1024, kFirstRun = 1024, kMergeThreads = 256;
constexpr int kLargestPickedK = 16, kPickItems = 8, kPickThreads = 128;
constexpr int kEnoughThreads = 1 << 18;

template <typename T>
struct Problem {
  const T* scores;
  T* values;
  int32_t* indices;
  int length, k, index_bits;
  bool largest;

  static constexpr int kRankShift = 64 - 8 * sizeof(T);

  __device__ Key index_mask() const { return (Key(1) << index_bits) - 1; }

  // Never 0, which pads a piece. Its bits are at the top, where selection starts.
  __device__ Key key(T score, int index) const {
    return Key(rank_of(score, largest)) << kRankShift | (index_mask() - index) << (kRankShift - index_bits);
  }

  __device__ void emit(int64_t row, int place, Key key) const {
    int index = ~key >> (kRankShift - index_bits) & index_mask();
    indices[row * k + place] = index;
    values[row * k + place] = scores[row * length + index];
  }
};

// One launch over rows of `count` keys. With no `from` it reads the scores, and with no `to` it gives the result.
struct Round {
  const Key* from;
  Key* to;
  int count, piece, keep;
  bool sorts;

  __host__ __device__ int pieces() const { return (count - 1) / piece + 1; }
  __host__ __device__ int kept() const {
    int last = count - (pieces() - 1) * piece;
    return (pieces() - 1) * keep + (last < keep ? last : keep);
  }
};

// A bound that exactly `wanted` of the block's keys reach, found digit by digit.
template <int kItems>
__device__ Key threshold_of(const Key (&keys)[kItems], int wanted) {
  __shared__ int counts[kDigits], chosen_digit, still_wanted;
  for (int digit = threadIdx.x; digit < kDigits; digit += blockDim.x) counts[digit] = 0;
  __syncthreads();
  Key prefix = 0;
  for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {
    prefix <<= kDigitBits;
#pragma unroll
    for (Key key : keys) {
      Key digit = (key >> shift) ^ prefix;
      if (digit < kDigits) atomicAdd(&counts[digit], 1);
    }
    __syncthreads();
    if (threadIdx.x < kWarp) {
      constexpr int kShare = kDigits / kWarp;
      int top = kDigits - 1 - threadIdx.x * kShare, mine[kShare], sum = 0;
#pragma unroll
      for (int i = 0; i < kShare; ++i) sum += mine[i] = counts[top - i], counts[top - i] = 0;
      int through = sum;
#pragma unroll
      for (int gap = 1; gap < kWarp; gap *= 2) {
        int other = __shfl_up_sync(~0u, through, gap);
        if (threadIdx.x >= gap) through += other;
      }
      int rest = wanted - (through - sum);
#pragma unroll
      for (int i = 0; i < kShare; rest -= mine[i++]) {
        if (rest > 0 && rest <= mine[i]) chosen_digit = top - i, still_wanted = rest == mine[i] ? 0 : rest;
      }
    }
    __syncthreads();
    prefix |= chosen_digit, wanted = still_wanted;
    if (!wanted || !shift) return prefix << shift;
  }
}

// Bitonic, and descending. Every comparison points the same way, so the places beyond `count` need not exist.
__device__ void sort(Key* keys, int count) {
  int pairs = count > 1 ? 1 << (31 - __clz(count - 1)) : 0;
  for (int half = 1; half < count; half *= 2) {
    for (int gap = half; gap; gap /= 2) {
      for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        int low = 2 * pair - (pair & (gap - 1)), high = low ^ (gap == half ? 2 * half - 1 : gap);
        if (high >= count) continue;
        Key a = keys[low], b = keys[high];
        if (a < b) keys[low] = b, keys[high] = a;
      }
      __syncthreads();
    }
  }
}

template <typename T, int kItems>
__global__ void __launch_bounds__(kMostThreads) select_in_pieces(Problem<T> problem, Round round) {
  extern __shared__ Key winners[];
  __shared__ int found;
  int64_t row = blockIdx.x / unsigned(round.pieces());
  int piece = blockIdx.x - row * round.pieces(), start = piece * round.piece;
  int count = min(round.piece, round.count - start), wanted = min(round.keep, count);

  // Reading the last place again, in the stead of a branch, lets all the loads be in flight at once.
  auto place = [&](int item) { return start + min(item * int(blockDim.x) + int(threadIdx.x), count - 1); };
  Key keys[kItems];
  if (round.from) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = round.from[row * round.count + place(i)];
  } else {
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = problem.key(problem.scores[row * round.count + place(i)], place(i));
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) keys[i] = i * blockDim.x + threadIdx.x < count ? keys[i] : 0;

  if (threadIdx.x == 0) found = 0;
  Key threshold = max(wanted < count ? threshold_of(keys, wanted) : 0, Key(1));
  __syncthreads();
#pragma unroll
  for (Key key : keys) {
    if (key >= threshold) winners[atomicAdd(&found, 1)] = key;
  }
  __syncthreads();
  if (round.sorts) sort(winners, wanted);
  for (int at = threadIdx.x; at < wanted; at += blockDim.x) {
    if (round.to) {
      round.to[row * round.kept() + piece * round.keep + at] = winners[at];
    } else {
      problem.emit(row, at, winners[at]);
    }
  }
}

// 2^lane_bits threads hold a row, and take out its best key k times.
template <typename T>
__global__ void __launch_bounds__(kPickThreads) pick_in_short_rows(Problem<T> problem, int64_t rows, int lane_bits) {
  int64_t row = (int64_t(blockIdx.x) * kPickThreads + threadIdx.x) >> lane_bits;
  int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const T* scores = problem.scores + min(row, rows - 1) * problem.length;
  Key keys[kPickItems];
#pragma unroll
  for (int i = 0; i < kPickItems; ++i) {
    int index = min(i * lanes + lane, problem.length - 1);  // the copies of a key are taken out with it
    keys[i] = problem.key(scores[index], index);
  }
  for (int place = 0; place < problem.k; ++place) {
    Key best = 0;
#pragma unroll
    for (Key key : keys) best = max(best, key);
    for (int gap = lanes / 2; gap; gap /= 2) best = max(best, __shfl_xor_sync(~0u, best, gap));
#pragma unroll
    for (Key& key : keys) key = key == best ? 0 : key;
    if (row < rows && lane == (place & (lanes - 1))) problem.emit(row, place, best);
  }
}

// Merges neighbouring sorted runs, of which only the first k keys matter. Each key finds its place by bisection.
template <typename T>
__global__ void __launch_bounds__(kMergeThreads)
    merge_runs(Problem<T> problem, const Key* from, Key* to, unsigned run, unsigned blocks_per_row) {
  int64_t row = blockIdx.x / blocks_per_row;
  unsigned at = (blockIdx.x - row * blocks_per_row) * kMergeThreads + threadIdx.x, length = problem.length;
  unsigned k = problem.k, own = at & (run - 1), other = (at - own) ^ run;
  if (at >= length || own >= k) return;
  from += row * length;
  Key key = from[at];
  unsigned low = 0, high = other < length ? min(min(run, k), length - other) : 0;
  while (low < high) {
    unsigned middle = (low + high) / 2;
    from[other + middle] > key ? low = middle + 1 : high = middle;
  }
  if (own + low >= k) return;
  if (to) {
    to[row * length + (other & ~run) + own + low] = key;
  } else {
    problem.emit(row, own + low, key);
  }
}

template <typename T>
void launch(const Problem<T>& problem, int64_t rows, const Round& round, cudaStream_t stream) {
  int64_t blocks = rows * round.pieces();
  int count = std::min(round.piece, round.count), keep = std::min(round.keep, count);
  // Few items for each thread finish a block sooner, and many get through more blocks.
  bool is_crowded = count > kWarp * kFewItems && blocks * count / kFewItems > kEnoughThreads && keep * 8 < count;
  int items = count > kSmallPiece || is_crowded ? kManyItems : kFewItems;
  int threads = ceil_div(count, items * kWarp) * kWarp;
  if (round.sorts) threads = std::max<int>(threads, std::min<int>(ceil_div(keep, 2 * kWarp) * kWarp, kMostThreads));
  auto kernel = items == kManyItems ? select_in_pieces<T, kManyItems> : select_in_pieces<T, kFewItems>;
  kernel<<<blocks, threads, keep * sizeof(Key), stream>>>(problem, round);
}

template <typename T>
void by_selecting(const Problem<T>& problem, int64_t rows, Key* spare, Key* other_spare, cudaStream_t stream) {
  Round round{nullptr, spare, problem.length, 0, problem.k, false};
  while (round.count > kLargePiece) {
    round.piece = kSmallPiece;
    if (round.kept() > kSmallPiece) round.piece = kLargePiece;
    launch(problem, rows, round, stream);
    std::swap(spare, other_spare);
    round.count = round.kept(), round.from = round.to, round.to = spare;
  }
  launch(problem, rows, {round.from, nullptr, round.count, round.count, problem.k, true}, stream);
}

template <typename T>
void by_merging(const Problem<T>& problem, int64_t rows, Key* from, Key* to, cudaStream_t stream) {
  launch(problem, rows, {nullptr, from, problem.length, kFirstRun, kFirstRun, true}, stream);
  int64_t blocks_per_row = ceil_div(problem.length, kMergeThreads);
  for (int64_t run = kFirstRun; run < problem.length; run *= 2, std::swap(from, to)) {
    merge_runs<<<rows * blocks_per_row, kMergeThreads, 0, stream>>>(
        problem, from, 2 * run < problem.length ? to : nullptr, run, blocks_per_row);
  }
}

}  // namespace

size_t topk_workspace(int64_t rows, int32_t length, int32_t k) {
  int64_t kept = k > kLargestSelectedK ? length : length > kLargePiece ? ceil_div(length, kSmallPiece) * k : 0;
  return 2 * sizeof(Key) * rows * kept;
}

cudaError_t topk(Scalar scalar, const void* scores, int64_t rows, int32_t length, int32_t k, bool largest, void* values,
                 int32_t* indices, void* workspace, cudaStream_t stream) {
  if (k < 0 || k > length || rows * ceil_div(length, kMergeThreads) > INT32_MAX) return cudaErrorInvalidValue;
  if (rows * k == 0) return cudaSuccess;
  return with_scalar(scalar, [&](auto type) {
    using T = typename decltype(type)::type;
    Problem<T> problem{
        static_cast<const T*>(scores), static_cast<T*>(values), indices, length, k, ceil_log2(length), largest};
    Key *first = static_cast<Key*>(workspace), *second = first + topk_workspace(rows, length, k) / (2 * sizeof(Key));
    if (k <= kLargestPickedK && length <= kWarp * kPickItems) {
      int lane_bits = ceil_log2(ceil_div(length, kPickItems));
      pick_in_short_rows<<<ceil_div(rows << lane_bits, kPickThreads), kPickThreads, 0, stream>>>(problem, rows,
                                                                                                 lane_bits);
    } else {
      (k <= kLargestSelectedK ? by_selecting<T> : by_merging<T>)(problem, rows, first, second, stream);
    }
  });
}

}  // namespace torch2trt
