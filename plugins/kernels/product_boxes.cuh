// The product on Hopper. Two warps have boxes of pixels and filters copied, and groups of four multiply them.
#pragma once

#include <cuda.h>

#include "product_ending.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "hopper.cuh"
#endif

namespace torch2trt {
namespace {

constexpr int kMostSlots = 16, kCopiers = 2, kAlignment = 1024, kBarrierBytes = 16 * kMostSlots;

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
    auto start_filters = [&] {
      ring.filled(slot).expect(p.copied_bytes);
#pragma unroll 1
      for (unsigned tap = 0; tap < p.taps; ++tap) {
        int4 filters = make_int4(first_channel + channel, across, down + tap, own.first_column);
        start_box(to + p.image_bytes + tap * T::kColumns * T::kRowBytes, p.filters, filters, ring.filled(slot));
      }
    };
    // The first filters come while the kernel before this one runs. More of them would hold up the first pixels.
    bool is_early = p.has_ready_weights && first < kCopiers && lane == 0;
    if (is_early) start_filters();
    __syncwarp();
    if (first < kCopiers) await_inputs();
#pragma unroll 1
    for (unsigned turn = 0; turn < turns; ++turn, __syncwarp()) {
      if (turn != lane) continue;
      if (round) ring.emptied(slot).await(round - 1);
      if (!is_early) start_filters();
      start_box(to, p.images[source], pixels, ring.filled(slot));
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

}  // namespace
}  // namespace torch2trt
