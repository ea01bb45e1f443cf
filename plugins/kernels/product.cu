// Convolutions and linear layers as one matrix product, whose rows are pixels and whose columns are filters.
#include <iterator>

#include "product_operands.cuh"

namespace torch2trt {
namespace {

constexpr int kMostSharedBytes = 99 << 10;  // that every GPU from Ampere on gives a block

// A block's part of the result, and the terms of one stage. Its warps lie in a grid, and `kSlices` such grids share
// the terms, so that a small result still has work for a large GPU. A multiprocessor has room for `kBlocks` of them.
template <int kRows_, int kColumns_, int kDepth_, int kWarpsDown_, int kWarpsAcross_, int kSlices_, int kStages_,
          int kBlocks_>
struct Tile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kDepth = kDepth_, kStages = kStages_, kBlocks = kBlocks_;
  static constexpr int kWarpsDown = kWarpsDown_, kWarpsAcross = kWarpsAcross_, kSlices = kSlices_;
  static constexpr int kThreads = 32 * kWarpsDown * kWarpsAcross * kSlices;
  static constexpr int kSquaresDown = kRows / kWarpsDown / 16, kSquaresAcross = kColumns / kWarpsAcross / 16;
  static constexpr int kStageBytes = 2 * (kRows + kColumns) * kDepth,
                       kSumsBytes = 4 * kSlices * kRows * SharedSums<kColumns>::kPitch;
};

template <typename T, typename Rows>
__global__ __launch_bounds__(T::kThreads, T::kBlocks) void multiply(Plan p) {
  unsigned first_row = blockIdx.x, first_column = p.tiles_across.take_remainder(first_row) * T::kColumns;
  first_row *= T::kRows;
  Rows windows(p, first_row);
  Filters<T> filters{first_column};

  using Buffer = SharedRows<T::kDepth>;
  Buffer filled, read;
  auto advance = [](Buffer& buffer) {
    buffer.address += T::kStageBytes;
    if (buffer.address == Buffer().address + T::kStages * T::kStageBytes) buffer = {};
  };

  prefetch_weights(p, p.terms);
  await_inputs();
#pragma unroll 1
  for (int stage = 0; stage < T::kStages - 1; ++stage, advance(filled)) {
    if (stage < p.stages) {
      filters.load_next(p, filled.from(T::kRows), true);
      windows.prepare(p), windows.load_next(p, filled, true);
    }
    end_stage();
  }
  auto pixel_of = [&](unsigned row) { return first_row + row < p.rows ? int(first_row + row) : -1; };
  Finisher<T::kRows, T::kColumns, T::kThreads, decltype(pixel_of)> finisher(p, first_column, pixel_of);
  constexpr bool kStartsEarly = finisher.kCanStartEarly && T::kBlocks <= 4 && std::is_same_v<Rows, Windows<T>>;
  if (kStartsEarly) finisher.start_loads();

  constexpr int kTurns = T::kDepth / 16 / T::kSlices;
  unsigned warp = threadIdx.x / 32, slice = warp / (T::kWarpsDown * T::kWarpsAcross);
  unsigned warp_row = warp % T::kWarpsDown * 16 * T::kSquaresDown;
  unsigned warp_column = warp / T::kWarpsDown % T::kWarpsAcross * 16 * T::kSquaresAcross;
  unsigned left = Buffer::lane_in_rows(warp_row, slice * kTurns);
  unsigned right = Buffer::lane_in_columns(T::kRows + warp_column, slice * kTurns);
  Sums sums[T::kSquaresDown][2 * T::kSquaresAcross] = {};
#pragma unroll 1
  for (int stage = 0; stage < p.stages; ++stage, advance(read), advance(filled)) {
    bool has_more = stage + T::kStages - 1 < p.stages;
    windows.prepare(p);
    await_stages<T::kStages - 2>();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      Square a[T::kSquaresDown], b[T::kSquaresAcross];
#pragma unroll
      for (int i = 0; i < T::kSquaresDown; ++i) a[i] = load_square(read.square(left, i, turn));
#pragma unroll
      for (int j = 0; j < T::kSquaresAcross; ++j) b[j] = load_square(read.square(right, j, turn));
      if (turn == 0) filters.load_next(p, filled.from(T::kRows), has_more);
      if (turn == (kTurns > 2)) windows.load_next(p, filled, has_more), end_stage();
#pragma unroll
      for (int i = 0; i < T::kSquaresDown; ++i) {
#pragma unroll
        for (int j = 0; j < T::kSquaresAcross; ++j) add_product(sums[i] + 2 * j, a[i], b[j]);
      }
    }
  }

  if (!kStartsEarly) finisher.start_loads();
  await_stages<0>();
  SharedSums<T::kColumns> parts{reinterpret_cast<float*>(shared_memory)};
#pragma unroll
  for (int i = 0; i < T::kSquaresDown; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * T::kSquaresAcross; ++j) {
      parts.put(slice * T::kRows + warp_row + 16 * i, warp_column / 8 + j, sums[i][j]);
    }
  }
  __syncthreads();
  finisher.finish([&](auto& y, auto& rows) {
#pragma unroll
    for (int other = 0; other < T::kSlices; ++other) {
      finisher.for_rows([&](int i) { parts.add(y[i], parts.address(other * T::kRows + rows[i], finisher.eight())); });
    }
  });
}

int terms_of(const Product& p) {
  return ceil_div(p.channels * p.form.vertical.length * p.form.horizontal.length, 8) * 8;
}

struct Choice {
  void (*kernel)(Plan);
  bool is_planar;
  int rows, columns, depth, threads, stages, blocks_at_once, stage_bytes, sums_bytes;

  int64_t blocks(const Product& p) const { return ceil_div(rows_of(p), rows) * ceil_div(p.columns, columns); }
  int stages_of(const Product& p) const { return ceil_div(terms_of(p), depth); }

  // A short sum leaves room for more blocks.
  int shared_bytes(const Product& p) const {
    return std::max(sums_bytes, std::min(stages, stages_of(p)) * stage_bytes);
  }

  // The numbers are a fit to timings on an H200, for its busiest multiprocessor.
  double microseconds(const Product& p, int multiprocessors) const {
    int64_t own = ceil_div(blocks(p), multiprocessors), waves = ceil_div(own, blocks_at_once);
    int gathered = is_planar ? 6 * rows : rows;  // one value at a time
    double stage = 2.33e-5 * ((gathered + columns + rows * columns / 50.0) * depth + 1000);
    return 1.19 + 0.93 * waves + (waves + 0.7 * (own - waves)) * stages_of(p) * stage + 1.3e-4 * own * rows * columns;
  }

  Plan plan(const Product& p) const {
    int across = p.form.horizontal.length;
    Divisor firsts = is_planar ? across : p.channels, seconds = is_planar ? p.form.vertical.length : across;
    // clang-format off
    return {p, unsigned(rows_of(p)), unsigned(terms_of(p)), stages_of(p), Term(depth, firsts, seconds), firsts, seconds,
            p.out.height, ceil_div(p.columns, columns)};
    // clang-format on
  }
};

template <typename T, template <typename> typename Rows = Windows>
constexpr Choice choice() {
  static_assert(std::max(T::kStages * T::kStageBytes, T::kSumsBytes) <= kMostSharedBytes);
  bool is_planar = std::is_same_v<Rows<T>, PlanarWindows<T>>;
  return {multiply<T, Rows<T>>, is_planar,  T::kRows,   T::kColumns,    T::kDepth,
          T::kThreads,          T::kStages, T::kBlocks, T::kStageBytes, T::kSumsBytes};
}

const Choice kChoices[] = {
    choice<Tile<128, 128, 64, 2, 2, 1, 3, 2>>(),
    choice<Tile<128, 96, 64, 4, 2, 1, 3, 1>>(),
    choice<Tile<64, 64, 64, 2, 2, 1, 4, 3>>(),
    choice<Tile<64, 64, 128, 2, 2, 2, 3, 2>>(),
    choice<Tile<64, 32, 64, 2, 1, 2, 4, 4>>(),
    choice<Tile<32, 32, 128, 2, 1, 2, 4, 3>>(),
    choice<Tile<16, 32, 256, 1, 1, 8, 4, 2>>(),
    choice<Tile<16, 16, 256, 1, 1, 8, 6, 2>>(),
    choice<Tile<128, 32, 32, 4, 1, 1, 3, 4>>(),
    choice<Tile<128, 16, 32, 4, 1, 1, 3, 5>>(),
    choice<Tile<128, 16, 32, 4, 1, 1, 2, 6>, PlanarWindows>(),
    choice<Tile<128, 32, 32, 4, 1, 1, 2, 5>, PlanarWindows>(),
    choice<Tile<64, 64, 64, 4, 2, 1, 2, 3>, PlanarWindows>(),
    choice<Tile<16, 64, 256, 1, 2, 4, 2, 2>, PlanarWindows>(),
};

const Choice& fastest(const Product& p, int count) {
  auto time = [&](const Choice& c) { return c.is_planar == bool(p.is_planar) ? c.microseconds(p, count) : INFINITY; };
  return *std::min_element(std::begin(kChoices), std::end(kChoices),
                           [&](auto& a, auto& b) { return time(a) < time(b); });
}

}  // namespace

cudaError_t product(const Product& p, int32_t tile, cudaStream_t stream) {
  int longest = std::max(p.form.vertical.length, p.form.horizontal.length);
  if (longest > kLongestWindow) return cudaErrorInvalidValue;
  if (int variant = tile - int(std::size(kChoices)); variant >= 0)
    return product_on_hopper(p, variant, INFINITY, stream);
  int count = multiprocessors();
  const Choice& chosen = tile < 0 ? fastest(p, count) : kChoices[tile];
  if (tile < 0) {
    cudaError_t status = product_on_hopper(p, -1, chosen.microseconds(p, count), stream);
    if (status != cudaErrorNotSupported) return status;
  }
  if (chosen.is_planar != bool(p.is_planar)) return cudaErrorNotSupported;
  return launch(chosen.kernel, chosen.blocks(p), chosen.threads, chosen.shared_bytes(p), chosen.plan(p), stream);
}

}  // namespace torch2trt
