// The product on Hopper. One thread has boxes of pixels and filters copied, and groups of four warps multiply them.
#include "product_ending.cuh"

#if CUDART_VERSION >= 12030
#include <cuda.h>
#include <dlfcn.h>

#include <iterator>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "hopper.cuh"
#endif

namespace torch2trt {
namespace {

constexpr int kMostSlots = 16, kCopiers = 2, kAlignment = 1024;
constexpr int kBarrierBytes = 16 * kMostSlots, kLongestBox = 256, kLongestStride = 8, kTallWidth = 8;
constexpr int kSharedBytes = 228 << 10, kReservedBytes = 1152;  // of a multiprocessor, and by CUDA for each block

// A stage is a tile's depth of channels of one source, at one place of the window or down a whole column of it. The
// latter's box is taller than the tile, and each of its `taps` starts `tap_bytes` further in.
struct Boxes : Ending {
  Divisor box_width, box_height, boxes_across, boxes_down, tiles_across, chunks, window_width, slots;
  unsigned box_batch, stages, taps, tap_bytes;
  unsigned slices;  // the blocks of a cluster, which share a tile's stages
  unsigned image_bytes, slot_bytes, copied_bytes;
  Pixels grid;  // that the boxes cover
  CUtensorMap filters, images[kMostSources];
};

template <int kRows_, int kColumns_, int kDepth_, int kGroups_, int kBlocks_>
struct Tile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kDepth = kDepth_, kGroups = kGroups_, kBlocks = kBlocks_;
  static constexpr int kRowBytes = 2 * kDepth;
  static constexpr int kWorkers = 128 * kGroups, kThreads = kWorkers + 32 * kCopiers, kParts = kRows / kGroups / 64;
  static constexpr int kSumsBytes = 4 * kRows * SharedSums<kColumns>::kPitch;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// A block's part of the work.
struct Share {
  unsigned slice, first_column, x, y, image, first_stage, stages;

  __device__ Share(const Boxes& p, int columns) {
    unsigned shift = __ffs(p.slices) - 1;
    slice = blockIdx.x & (p.slices - 1), image = blockIdx.x >> shift;
    first_column = p.tiles_across.take_remainder(image) * columns;
    x = p.boxes_across.take_remainder(image) * p.box_width.value;
    y = p.boxes_down.take_remainder(image) * p.box_height.value;
    image *= p.box_batch;
    first_stage = p.stages * slice >> shift, stages = (p.stages * (slice + 1) >> shift) - first_stage;
  }

  // In the result, or -1.
  __device__ int pixel(const Boxes& p, unsigned row) const {
    int across = x + p.box_width.take_remainder(row), down = y + p.box_height.take_remainder(row), item = image + row;
    bool exists = across < p.grid.width && down < p.grid.height && row < p.box_batch && item < p.grid.batch;
    return exists ? (item * p.grid.height + down) * p.grid.width + across : -1;
  }
};

// The slots of shared memory that the stages take in turn, after the two barriers of each.
struct Ring {
  unsigned start;

  __device__ Barrier filled(unsigned slot) const { return {start - 16 - 16 * slot}; }
  __device__ Barrier emptied(unsigned slot) const { return {start - 8 - 16 * slot}; }
};

// Each lane works out one stage's boxes, and they start their copies in turn.
template <typename T>
__device__ void copy_stages(const Boxes& p, const Share& own, Ring ring) {
  const Window &vertical = p.form.vertical, &horizontal = p.form.horizontal;
  unsigned lane = threadIdx.x % 32;
#pragma unroll 1
  for (unsigned first = (threadIdx.x - T::kWorkers) / 32; first < own.stages; first += 32 * kCopiers) {
    unsigned round = first + lane * kCopiers, down = own.first_stage + round, slot = p.slots.take_remainder(round);
    int channel = p.chunks.take_remainder(down) * T::kDepth, across = p.window_width.take_remainder(down);
    int source = 0, first_channel = 0;
    while (channel >= p.sources[source].count) {
      int count = p.sources[source++].count;
      first_channel += count, channel -= (count + T::kDepth - 1) / T::kDepth * T::kDepth;
    }
    int4 pixels = make_int4(channel, own.x * horizontal.stride - horizontal.padding + across * horizontal.dilation,
                            own.y * vertical.stride - vertical.padding + down * vertical.dilation, own.image);
    unsigned to = ring.start + slot * p.slot_bytes, turns = min(32u, (own.stages - first + kCopiers - 1) / kCopiers);
    if (first < kCopiers) await_inputs();
#pragma unroll 1
    for (unsigned turn = 0; turn < turns; ++turn, __syncwarp()) {
      if (turn != lane) continue;
      if (round) ring.emptied(slot).await(round - 1);
      ring.filled(slot).expect(p.copied_bytes);
      start_box(to, p.images[source], pixels, ring.filled(slot));
#pragma unroll 1
      for (unsigned tap = 0; tap < p.taps; ++tap) {
        int4 filters = make_int4(first_channel + channel, across, down + tap, own.first_column);
        start_box(to + p.image_bytes + tap * T::kColumns * T::kRowBytes, p.filters, filters, ring.filled(slot));
      }
    }
  }
}

template <typename T>
__device__ void add_stages(const Boxes& p, const Share& own, Ring ring, unsigned first_row,
                           Sums (&sums)[T::kParts][T::kColumns / 8]) {
  __builtin_assume(own.stages > 0);
  constexpr int kLag = T::kGroups == 1;  // a lone group overlaps its own stages
#pragma unroll 1
  for (unsigned stage = 0, slot = 0, last = 0, round = 0; stage < own.stages; ++stage) {
    unsigned start = ring.start + slot * p.slot_bytes, tap = 0;
    uint64_t left = factor_at<T::kDepth>(start + first_row * T::kRowBytes),
             right = factor_at<T::kDepth>(start + p.image_bytes);
    ring.filled(slot).await(round);
#pragma unroll 1
    do {
      begin_products();
#pragma unroll
      for (int term = 0; term < T::kDepth; term += 16) {
#pragma unroll
        for (int i = 0; i < T::kParts; ++i)
          start_product(sums[i], left + (64 * i * T::kDepth + term) / 8, right + term / 8);
      }
      end_products();
      left += p.tap_bytes / 16, right += T::kColumns * T::kRowBytes / 16;
    } while (++tap < p.taps);
    await_products<kLag>();
    if (threadIdx.x % 32 == 0 && (stage || !kLag)) ring.emptied(kLag ? last : slot).arrive();
    if (last = slot; ++slot == p.slots.value) slot = 0, ++round;
  }
  await_products<0>();
}

template <typename T>
__device__ void add_and_finish(const Boxes& p, const Share& own, Ring ring, const int* pixels) {
  unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0), first_row = warp / 4 * T::kParts * 64;
  auto pixel_of = [&](unsigned row) { return pixels[row]; };
  await_inputs();
  Finisher<T::kRows, T::kColumns, T::kWorkers, decltype(pixel_of)> finisher(p, own.first_column, pixel_of, own.slice,
                                                                            p.slices);
  finisher.kCanStartEarly ? finisher.start_loads() : finisher.prefetch_shortcuts();
  Sums sums[T::kParts][T::kColumns / 8] = {};
  add_stages<T>(p, own, ring, first_row, sums);

  await_threads<T::kWorkers>();  // the sums take the place of the stages
  SharedSums<T::kColumns> parts{static_cast<float*>(__cvta_shared_to_generic(ring.start))};
#pragma unroll
  for (int i = 0; i < T::kParts; ++i) {
#pragma unroll
    for (int j = 0; j < T::kColumns / 8; ++j) parts.put(first_row + 64 * i + warp % 4 * 16, j, awaited(sums[i][j]));
  }
  if (!finisher.kCanStartEarly) finisher.start_loads();
  p.slices > 1 ? await_cluster() : await_threads<T::kWorkers>();
  finisher.finish([&](auto& y, auto& rows) {
    auto place = [&](int i) { return parts.address(rows[i], finisher.eight()); };
    if (p.slices == 1) return finisher.for_rows([&](int i) { parts.add(y[i], place(i)); });
#pragma unroll 1
    for (unsigned rank = 0; rank < p.slices; ++rank) {
      finisher.for_rows([&](int i) {
        if (finisher.has(i)) parts.add(y[i], in_block(rank, place(i)));
      });
    }
  });
  if (p.slices > 1) meet_cluster();  // others may still read this block's sums
}
#endif

// Built for any other GPU it is empty, and so has no shared memory of its own.
template <typename T>
__global__ __launch_bounds__(T::kThreads, T::kBlocks) void multiply_boxes(const __grid_constant__ Boxes p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ int pixels[T::kRows];
  unsigned start = (shared_address(shared_memory) + kBarrierBytes + kAlignment - 1) / kAlignment * kAlignment;
  Ring ring{__shfl_sync(~0u, start, 0)};  // or the compiler works it out again in every stage
  Share own(p, T::kColumns);
  if (unsigned slot = threadIdx.x; slot < p.slots.value) {
    ring.filled(slot).start(1), ring.emptied(slot).start(T::kWorkers / 32);
  }
  if (threadIdx.x < T::kRows) pixels[threadIdx.x] = own.pixel(p, threadIdx.x);
  if (threadIdx.x == T::kWorkers) prefetch_map(p.filters), prefetch_map(p.images[0]);
  prefetch_weights(p, p.channels * p.form.vertical.length * p.form.horizontal.length);
  __syncthreads();
  threadIdx.x < T::kWorkers ? add_and_finish<T>(p, own, ring, pixels) : copy_stages<T>(p, own, ring);
#endif
}

struct Choice {
  void (*kernel)(Boxes);
  int rows, columns, depth, threads, blocks_at_once, sums_bytes;
};

template <typename T>
constexpr Choice choice() {
  return {multiply_boxes<T>, T::kRows, T::kColumns, T::kDepth, T::kThreads, T::kBlocks, T::kSumsBytes};
}

const Choice kChoices[] = {
    choice<Tile<64, 32, 64, 1, 4>>(),   choice<Tile<64, 48, 64, 1, 3>>(),  choice<Tile<64, 64, 64, 1, 3>>(),
    choice<Tile<128, 64, 64, 2, 2>>(),  choice<Tile<128, 96, 64, 2, 2>>(), choice<Tile<128, 128, 64, 2, 2>>(),
    choice<Tile<128, 256, 64, 2, 1>>(), choice<Tile<128, 64, 32, 2, 2>>(), choice<Tile<256, 32, 64, 2, 2>>(),
    choice<Tile<256, 32, 32, 2, 2>>(),
};
constexpr int kSlicings = 3, kVariants = std::size(kChoices) * kSlicings * 2;

const Choice& tile_of(int variant) { return kChoices[variant / 2 / kSlicings]; }

int boxes_in(const Pixels& image, const Pixels& box) {
  auto along = [&](auto axis) { return (image.*axis + box.*axis - 1u) / box.*axis; };
  return along(&Pixels::batch) * along(&Pixels::height) * along(&Pixels::width);
}

// Of up to `rows` pixels, the one that covers the result in the fewest.
Pixels box_for(const Product& p, int rows) {
  Pixels best{1, 1, 1};
  for (int most = rows; most >= 4; most /= 2) {
    int width = std::min({most, p.out.width, kLongestBox / p.form.horizontal.stride});
    int height = std::min({rows / width, p.out.height, kLongestBox / p.form.vertical.stride});
    Pixels box{std::min(rows / (width * height), p.out.batch), height, width};
    if (boxes_in(p.out, box) < boxes_in(p.out, best)) best = box;
  }
  return best;
}

bool describe(CUtensorMap& map, const Channels& x, Pixels all, unsigned depth, Pixels box, unsigned down = 1,
              unsigned across = 1) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  cuuint64_t lengths[] = {unsigned(x.count), unsigned(all.width), unsigned(all.height), unsigned(all.batch)};
  cuuint64_t pixel = 2ull * x.pitch, strides[] = {pixel, pixel * all.width, pixel * all.width * all.height};
  cuuint32_t extents[] = {depth, box.width * across, box.height * down, unsigned(box.batch)};
  cuuint32_t steps[] = {1, across, down, 1};
  return encode &&
         !encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 4, const_cast<void*>(x.data), lengths, strides, extents, steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, depth == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// A product as boxes see it. Where each pixel reads only its own, the images are one long row.
struct Problem : Product {
  int source_count = 0, multiprocessors = torch2trt::multiprocessors();

  Problem(const Product& given) : Product(given) {
    auto is_point = [](const Window& w) { return w.length == 1 && w.stride == 1 && w.padding == 0; };
    if (is_point(form.vertical) && is_point(form.horizontal)) in = out = {1, 1, rows_of(given)};
    for (int found = 0; found < channels;) found += sources[source_count++].count;
  }

  int chunks(int depth) const {
    int count = 0;
    for (int at = 0; at < source_count; ++at) count += (sources[at].count + depth - 1) / depth;
    return count;
  }
};

// A tile, the number of blocks that share it, and whether a stage is a whole column of the window.
struct Variant {
  const Choice& tile;
  int slices;
  bool is_tall, is_alone, suits = false;
  Pixels box;
  int taps, stages, own_stages, extra_lines, image_bytes, slot_bytes, slots;
  int64_t blocks;

  Variant(const Problem& p, int number, const Pixels& plain_box)
      : tile(tile_of(number)), slices(1 << number / 2 % kSlicings), is_tall(number % 2) {
    const Window& down = p.form.vertical;
    if (is_tall && (down.length == 1 || down.stride > 1)) return;
    taps = is_tall ? down.length : 1, stages = p.chunks(tile.depth) * (down.length / taps) * p.form.horizontal.length;
    own_stages = ceil_div(stages, slices), extra_lines = (taps - 1) * down.dilation;
    box = is_tall ? Pixels{1, tile.rows / kTallWidth, kTallWidth} : plain_box;
    blocks = boxes_in(p.out, box) * ceil_div(p.columns, tile.columns) * slices;
    image_bytes = (tile.rows + extra_lines * kTallWidth) * 2 * tile.depth;
    slot_bytes = image_bytes + taps * tile.columns * 2 * tile.depth;
    // Half a multiprocessor leaves room for another block. Where each could have one to itself it takes more, since
    // blocks that start early would otherwise end up in pairs.
    is_alone = blocks <= p.multiprocessors;
    slots = slots_in(2);
    if (is_alone || slots < std::min(2, own_stages)) slots = slots_in(1);
    suits = slices <= stages && slots >= std::min(2, own_stages) && blocks <= INT32_MAX;
    suits &= slices == 1 || blocks <= 3 * p.multiprocessors;
  }

  int other_bytes() const { return kAlignment + kBarrierBytes + 4 * tile.rows + kReservedBytes; }

  int shared_bytes() const {
    return std::max({slots * slot_bytes, tile.sums_bytes, is_alone * kSharedBytes / 2}) + kAlignment + kBarrierBytes;
  }

  int slots_in(int blocks_at_once) const {
    int room = kSharedBytes / blocks_at_once - other_bytes();
    return tile.sums_bytes > room ? 0 : std::min({room / slot_bytes, kMostSlots, own_stages});
  }

  // The numbers here and below are a fit to timings on an H200.
  double stage_microseconds() const {
    return std::max(2.42e-7 * taps * tile.depth * tile.rows * (tile.columns + 21), 7.7e-6 * slot_bytes);
  }

  double microseconds(const Problem& p) const {
    int at_once = std::min(tile.blocks_at_once, kSharedBytes / (shared_bytes() + 4 * tile.rows + kReservedBytes));
    int64_t own = ceil_div(blocks, p.multiprocessors), waves = ceil_div(own, at_once);
    double joining = slices == 1 ? 0 : slices == 2 ? 0.52 : 0.52 + 0.67 * own;
    double wave = tile.blocks_at_once > 1 ? 0.77 : 2.2;  // no other block works while a lone one starts and ends
    return 1.2 + wave * waves + own * (own_stages * stage_microseconds() + 1.56e-4 * tile.rows * tile.columns) +
           joining;
  }

  cudaError_t run(const Product& given, const Problem& p, cudaStream_t stream) const {
    const Window &down = p.form.vertical, &across = p.form.horizontal;
    Pixels copied{box.batch, box.height + extra_lines, box.width};
    unsigned copied_bytes = copied.batch * copied.height * copied.width * 2 * tile.depth + slot_bytes - image_bytes;
    // clang-format off
    Boxes plan{given, box.width, box.height, ceil_div(p.out.width, box.width), ceil_div(p.out.height, box.height),
               ceil_div(p.columns, tile.columns), p.chunks(tile.depth), across.length, slots, unsigned(box.batch), unsigned(stages),
               unsigned(taps), unsigned(down.dilation * kTallWidth * 2 * tile.depth), unsigned(slices),
               unsigned(image_bytes), unsigned(slot_bytes), copied_bytes, p.out};
    // clang-format on
    bool is_described = describe(plan.filters, {p.weights, p.channels, p.channels},
                                 {p.columns, down.length, across.length}, tile.depth, {tile.columns, 1, 1});
    for (int at = 0; at < p.source_count; ++at) {
      is_described &= describe(plan.images[at], p.sources[at], p.in, tile.depth, copied, down.stride, across.stride);
    }
    if (!is_described) return cudaErrorNotSupported;
    return launch(tile.kernel, blocks, tile.threads, shared_bytes(), plan, stream, slices);
  }
};

}  // namespace

bool multiplies_on_hopper() {
  cudaFuncAttributes compiled{};
  return !cudaFuncGetAttributes(&compiled, kChoices->kernel) && compiled.sharedSizeBytes;
}

cudaError_t product_on_hopper(const Product& given, int number, double to_beat, cudaStream_t stream) {
  if (number >= kVariants || !multiplies_on_hopper()) return number < 0 ? cudaErrorNotSupported : cudaErrorInvalidValue;
  int stride = std::max(given.form.vertical.stride, given.form.horizontal.stride);
  if (given.is_planar || stride > kLongestStride || !rows_of(given)) return cudaErrorNotSupported;
  Problem p(given);
  int best = -1, rows = 0;
  Pixels box, best_box;
  for (int tried = std::max(number, 0); tried < (number < 0 ? kVariants : number + 1); ++tried) {
    if (int own = tile_of(tried).rows; own != rows) box = box_for(p, rows = own);
    Variant variant(p, tried, box);
    double time = variant.suits ? variant.microseconds(p) : INFINITY;
    if (time < to_beat) best = tried, best_box = box, to_beat = time;
  }
  return best < 0 ? cudaErrorNotSupported : Variant(p, best, best_box).run(given, p, stream);
}

}  // namespace torch2trt
#else
bool torch2trt::multiplies_on_hopper() { return false; }

cudaError_t torch2trt::product_on_hopper(const Product&, int number, double, cudaStream_t) {
  return number < 0 ? cudaErrorNotSupported : cudaErrorInvalidValue;
}
#endif
