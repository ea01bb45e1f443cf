// Non-maximum suppression, with the results of torchvision's nms and batched_nms on CUDA.
//
// One launch sorts the boxes. A second notes for each box which better ones overlap it, as words of 32 bits. Few words
// have any bit set, so only those are stored, and flagged. A third, of one block, finds the survivors a tile at a time.
// The last two are repeated for each chunk of boxes, so that the workspace does not grow with the square of their
// number. All three read the count of real boxes on the device, and spend no time on the padding.
#include "numbers.cuh"

namespace torch2trt {
namespace {

constexpr int kWarp = 32, kMostBlocks = 1024, kInFlight = 8;
constexpr int kSortThreads = 512, kSortWarps = kSortThreads / kWarp, kStagedRanks = kSortThreads * kInFlight;
constexpr int kWorseBoxes = 256, kBetterBoxes = 64;  // those that a block compares at once
constexpr int kTile = kWarp * kWarp, kChunk = 9 * kTile;  // YOLO's 8,400 boxes and SSD's 8,732 are one chunk

// A box's place is its number in falling order of score. Its slot is its place within its chunk.
struct Problem : Suppression {
  const int32_t* given_count;
  int32_t *indices, *survivors;
  int rows, slots;

  float4* boxes;      // by place
  int *order, *tags;  // by place: the box's index, and its label's bits
  int* kept_places;   // of the survivors so far
  unsigned *flags, *words;
  float* spacing;  // between the classes, where they are shifted

  // Returns the bytes used.
  size_t lay_out(void* workspace) {
    slots = std::min(rows, kChunk);
    size_t used = 0, groups = ceil_div(slots, kWarp);
    auto take = [&](auto*& part, size_t length) {
      part = reinterpret_cast<decltype(+part)>(uintptr_t(workspace) + used);
      used += ceil_div(length * sizeof *part, 128) * 128;
    };
    take(boxes, rows), take(order, rows), take(tags, rows), take(kept_places, rows), take(spacing, 1);
    take(flags, (1 + ceil_div(slots, kTile)) * slots), take(words, groups * (groups + 1) / 2 * kWarp);
    return used;
  }

  __device__ int count() const { return given_count ? max(0, min(*given_count, rows)) : rows; }
  __device__ bool shifts(int count) const { return labels != Labels::kNone && count <= most_shifted; }

  // Bit b is set if the box in slot 32 * word + b is better, and overlaps this one. The words form a triangle.
  __device__ unsigned& word_of(int slot, int word) const {
    int group = slot / kWarp;
    return words[(group * (group + 1) / 2 + word) * kWarp + slot % kWarp];
  }

  // Which of a tile's 32 words are stored. For tile -1, whether a survivor of an earlier chunk overlaps the box.
  __device__ unsigned& flags_of(int slot, int tile) const { return flags[(tile + 1) * slots + slot]; }

  __device__ void clear_flags(int slot) const {
#pragma unroll 1
    for (int tile = -1; tile <= slot / kTile; ++tile) flags_of(slot, tile) = 0;
  }
};

__device__ float as_stored(float x, bool rounds) { return rounds ? rounded_to_half(x) : x; }

// One more than the largest coordinate, or NaN if any is.
template <typename T>
__device__ void find_spacing(const Problem& problem, const T* boxes, int count) {
  __shared__ float largest_of_warp[kSortWarps];
  float largest = -INFINITY;
  auto offer = [&](float x) { largest = overtakes(x, largest) ? x : largest; };
  for (int at = threadIdx.x; at < 4 * count; at += kStagedRanks) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) offer(load(boxes + min(at + i * kSortThreads, 4 * count - 1)));
  }
  for (int gap = kWarp / 2; gap; gap /= 2) offer(__shfl_xor_sync(~0u, largest, gap));
  if (threadIdx.x % kWarp == 0) largest_of_warp[threadIdx.x / kWarp] = largest;
  __syncthreads();
  if (threadIdx.x) return;
  for (float x : largest_of_warp) offer(x);
  *problem.spacing = as_stored(largest + 1, problem.rounds);
}

// Where classes are shifted, the float that multiplies the spacing. Otherwise a number that is equal within a class.
template <typename T>
__device__ int tag_of(const Problem& problem, const void* labels, int index, bool shifts) {
  if (problem.labels == Labels::kNone) return 0;
  bool is_whole = problem.labels == Labels::kIntegers;
  int whole = is_whole ? static_cast<const int32_t*>(labels)[index] : 0;
  float real = is_whole ? float(whole) : load(static_cast<const T*>(labels) + index) + 0.0f;  // -0 is 0
  return shifts ? __float_as_int(as_stored(real, problem.rounds)) : is_whole ? whole : __float_as_int(real);
}

// A box's place is the number of better ones. Counting them costs as much as comparing the boxes does, and needs only
// one launch. A block takes 32 boxes, and its warps share out the others. Block 0 finds the spacing meanwhile.
template <typename T>
__global__ void __launch_bounds__(kSortThreads, 2)
    sort_boxes(Problem problem, const T* boxes, const T* scores, const void* labels) {
  __shared__ __align__(16) unsigned ranks[kStagedRanks];
  __shared__ int counted[kSortWarps][kWarp];
  int count = problem.count(), thread = threadIdx.x, lane = thread % kWarp, warp = thread / kWarp;
  for (int at = blockIdx.x * kSortThreads + thread; at < problem.rows; at += gridDim.x * kSortThreads) {
    problem.indices[at] = 0;
    if (at < min(count, kChunk)) problem.clear_flags(at);
  }
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *problem.survivors = 0;
    if (count && problem.shifts(count)) find_spacing(problem, boxes, count);
    return;
  }
  for (int first = (blockIdx.x - 1) * kWarp; first < count; first += (gridDim.x - 1) * kWarp) {
    int index = min(first + lane, count - 1), place = 0, tag = 0;
    unsigned own = rank_of(scores[index], true);
    float4 box = {};
    if (warp == 0) {
      const T* corners = boxes + 4 * index;
      box = {load(corners), load(corners + 1), load(corners + 2), load(corners + 3)};
      tag = tag_of<T>(problem, labels, index, problem.shifts(count));
    }
    for (int start = 0; start < count; start += kStagedRanks) {
      T others[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) others[i] = scores[min(start + i * kSortThreads + thread, count - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        int staged = i * kSortThreads + thread, other = start + staged;
        ranks[staged] = other < count ? rank_of(others[i], true) + (other < first) : 0;  // the earlier wins a tie
      }
      __syncthreads();
      for (int at = warp * kWarp; at < min(kStagedRanks, count - start); at += kSortThreads) {
#pragma unroll
        for (int i = 0; i < kWarp; ++i) place += ranks[at + i] > own;
      }
      __syncthreads();
    }
    counted[warp][lane] = place;
    __syncthreads();
    if (warp) continue;
    place = __popc(__match_any_sync(~0u, own) & ((1u << lane) - 1));  // the ties among these 32
#pragma unroll
    for (int i = 0; i < kSortWarps; ++i) place += counted[i][lane];
    if (first + lane < count) problem.order[place] = index, problem.boxes[place] = box, problem.tags[place] = tag;
  }
}

struct Box {
  float4 corners;  // left, top, right, bottom
  int group;       // boxes of different groups leave each other alone
};

// In half precision the shifted corners are coarse, and with negative ones classes can meet. So it is in torchvision.
template <bool kRounds>
__device__ Box box_at(const Problem& problem, int place, bool shifts) {
  float4 c = problem.boxes[place];
  if (!shifts) return {c, problem.tags[place]};
  float shift = as_stored(__fmul_rn(__int_as_float(problem.tags[place]), *problem.spacing), kRounds);
  auto shifted = [&](float x) { return as_stored(__fadd_rn(x, shift), kRounds); };
  return {{shifted(c.x), shifted(c.y), shifted(c.z), shifted(c.w)}, 0};
}

// Each rounding is that of torchvision's wheels. They round half differences, but for a box's width, and fuse one of
// the two areas into their sum: the worse box's in float32, and the better one's in half.
template <bool kRounds>
__device__ float intersection_over_union(float4 better, float4 worse) {
  float width = fmaxf(as_stored(fminf(better.z, worse.z) - fmaxf(better.x, worse.x), kRounds), 0);
  float height = fmaxf(as_stored(fminf(better.w, worse.w) - fmaxf(better.y, worse.y), kRounds), 0);
  float4 fused = kRounds ? better : worse, other = kRounds ? worse : better;
  float area = __fmul_rn(other.z - other.x, as_stored(other.w - other.y, kRounds));
  float areas = __fmaf_rn(fused.z - fused.x, as_stored(fused.w - fused.y, kRounds), area);
  float shared = __fmul_rn(width, height);
  return __fdiv_rn(shared, __fsub_rn(areas, shared));
}

// Which of the `wanted` among 32 better boxes overlap this one. Four comparisons rule most of them out.
template <bool kRounds>
__device__ unsigned overlapping(const float4* corners, const int* groups, unsigned wanted, Box box, float threshold) {
  unsigned touching = threshold < 0 ? ~0u : 0, found = 0;
  float4 own = box.corners;
#pragma unroll
  for (int i = 0; i < kWarp; ++i) {
    float4 other = corners[i];
    if ((other.z > own.x) & (own.z > other.x) & (other.w > own.y) & (own.w > other.y)) touching |= 1u << i;
  }
  for (touching &= wanted; touching; touching &= touching - 1) {
    int i = __ffs(touching) - 1;
    if (groups[i] == box.group && intersection_over_union<kRounds>(corners[i], own) > threshold) found |= 1u << i;
  }
  return found;
}

// Compares the chunk from `start` with itself, and with the survivors of earlier chunks. Each thread has a worse box.
template <bool kRounds>
__global__ void __launch_bounds__(kWorseBoxes) compare_boxes(Problem problem, int start) {
  __shared__ float4 corners[kBetterBoxes];
  __shared__ int groups[kBetterBoxes];
  int count = problem.count(), size = min(count - start, kChunk), earlier = start ? *problem.survivors : 0;
  if (size <= 0) return;
  bool shifts = problem.shifts(count);
  int own_columns = ceil_div(size, kBetterBoxes), columns = own_columns + ceil_div(earlier, kBetterBoxes);
  for (int task = blockIdx.x; task < columns * int(ceil_div(size, kWorseBoxes)); task += gridDim.x) {
    int row = task / columns, column = task - row * columns, slot = row * kWorseBoxes + threadIdx.x;
    bool is_own = column < own_columns;
    int first = (is_own ? column : column - own_columns) * kBetterBoxes;
    if (is_own && first >= (row + 1) * kWorseBoxes) continue;
    Box box = box_at<kRounds>(problem, start + min(slot, size - 1), shifts);
    if (threadIdx.x < kBetterBoxes) {
      int at = min(first + int(threadIdx.x), (is_own ? size : earlier) - 1);
      Box better = box_at<kRounds>(problem, is_own ? start + at : problem.kept_places[at], shifts);
      corners[threadIdx.x] = better.corners, groups[threadIdx.x] = better.group;
    }
    __syncthreads();
    for (int at = 0; at < kBetterBoxes; at += kWarp) {
      int betters = (is_own ? slot : earlier) - (first + at), word = (first + at) / kWarp;
      if (slot >= size || betters <= 0) break;
      unsigned wanted = betters < kWarp ? (1u << betters) - 1 : ~0u;
      unsigned found = overlapping<kRounds>(corners + at, groups + at, wanted, box, problem.threshold);
      if (found && is_own) problem.word_of(slot, word) = found;
      if (found) atomicOr(&problem.flags_of(slot, is_own ? word / kWarp : -1), 1u << word % kWarp);
    }
    __syncthreads();
  }
}

// Which of a warp's boxes survive each other. `rivals` are the better lanes that overlap this one.
__device__ unsigned survivors_of_warp(bool is_free, unsigned rivals) {
  unsigned kept = __ballot_sync(~0u, is_free), before;
  do {
    before = kept, kept = __ballot_sync(~0u, is_free && !(rivals & before));
  } while (kept != before);
  return kept;
}

// A box survives unless a better one that survives overlaps it. Earlier tiles are settled. Within a tile all boxes ask
// that at once until nothing changes, which takes a few rounds, and at worst one for each warp.
__global__ void __launch_bounds__(kTile) sweep(Problem problem, int start) {
  __shared__ __align__(16) unsigned kept[kChunk / kWarp];
  int count = problem.count(), size = min(count - start, kChunk), total = *problem.survivors;
  int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  if (size <= 0) return;
  for (int tile = 0; tile * kTile < size; ++tile) {
    int slot = min(tile * kTile + int(threadIdx.x), size - 1), index = problem.order[start + slot];
    unsigned flags = problem.flags_of(slot, 0);
    bool is_free = !problem.flags_of(slot, -1) && slot == tile * kTile + int(threadIdx.x);
    for (int earlier = 0; earlier < tile; ++earlier) {
      unsigned next = problem.flags_of(slot, earlier + 1);
      for (; flags && is_free; flags &= flags - 1) {
        int word = earlier * kWarp + __ffs(flags) - 1;
        is_free = !(problem.word_of(slot, word) & kept[word]);
      }
      flags = next;
    }

    const unsigned* stored = &problem.word_of(slot, tile * kWarp);
    unsigned* kept_of_tile = kept + tile * kWarp;
    unsigned rivals = is_free && flags >> warp & 1 ? stored[warp * kWarp] : 0, words[kWarp];
    flags = is_free ? flags & ~(1u << warp) : 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) words[i] = flags >> i & 1 ? stored[i * kWarp] : 0;
    unsigned bits = survivors_of_warp(is_free, rivals), before;
    do {
      if (lane == 0) kept_of_tile[warp] = bits;
      __syncthreads();
      unsigned hits = 0;
      if (flags) {
#pragma unroll
        for (int i = 0; i < kWarp; ++i) hits |= words[i] & kept_of_tile[i];
      }
      before = bits, bits = survivors_of_warp(is_free && !hits, rivals);
    } while (__syncthreads_or(bits != before));

    // Two sums in one: the survivors of the whole tile, above those of the earlier warps.
    int sums = __popc(kept_of_tile[lane]) * (0x10000 + (lane < warp));
    for (int gap = kWarp / 2; gap; gap /= 2) sums += __shfl_xor_sync(~0u, sums, gap);
    int at = total + (sums & 0xffff) + __popc(bits & ((1u << lane) - 1));
    if (bits >> lane & 1) problem.indices[at] = index, problem.kept_places[at] = start + slot;
    total += sums >> 16;
    if (start + kChunk < count) problem.clear_flags(slot);  // for the next chunk
  }
  if (threadIdx.x == 0) *problem.survivors = total;
}

}  // namespace

size_t nms_workspace(int32_t rows) { return Problem{{}, nullptr, nullptr, nullptr, rows}.lay_out(nullptr); }

cudaError_t nms(Scalar scalar, const void* boxes, const void* scores, const void* labels, const int32_t* count,
                int32_t rows, const Suppression& suppression, int32_t* indices, int32_t* survivors, void* workspace,
                cudaStream_t stream) {
  if (rows < 0 || rows > INT32_MAX / 8) return cudaErrorInvalidValue;
  Problem problem{suppression, count, indices, survivors, rows};
  problem.lay_out(workspace);
  auto at_most = [](int64_t blocks) { return int(std::min<int64_t>(blocks, kMostBlocks)); };
  return with_scalar(scalar, [&](auto type) {
    using T = typename decltype(type)::type;
    sort_boxes<<<1 + at_most(ceil_div(rows, kWarp)), kSortThreads, 0, stream>>>(problem, static_cast<const T*>(boxes),
                                                                                static_cast<const T*>(scores), labels);
    auto compare = suppression.rounds ? compare_boxes<true> : compare_boxes<false>;
    for (int start = 0; start < rows; start += kChunk) {
      int size = std::min(rows - start, kChunk);
      int blocks = at_most(ceil_div(size, kWorseBoxes) * ceil_div(start + size, kBetterBoxes));
      compare<<<blocks, kWorseBoxes, 0, stream>>>(problem, start);
      sweep<<<1, kTile, 0, stream>>>(problem, start);
    }
  });
}

}  // namespace torch2trt
