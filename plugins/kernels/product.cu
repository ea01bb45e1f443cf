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
  static constexpr int kPitch = kColumns + 8;  // of the sums, whose rows then start in different banks
  static constexpr int kStageBytes = 2 * (kRows + kColumns) * kDepth, kSumsBytes = 4 * kSlices * kRows * kPitch;
};

// Where eight sums belong in the result.
struct Target {
  unsigned row, column;

  __device__ Target(const Plan& p, unsigned own_row, unsigned own_column) : row(own_row), column(own_column) {
    if (unsigned side = p.side.value; side > 1) {
      column = p.result_channels.take_remainder(own_column);
      unsigned x = p.width.take_remainder(own_row), across = p.side.take_remainder(own_column);
      row = ((own_row * side + own_column) * p.out.width + x) * side + across;
    }
  }
};

// Eight values of the shortcut. They are not touched until they are added, so that the load need not be waited for.
struct Shortcut {
  uint4 bits[2] = {};

  __device__ void load(const Plan& p, Target at) {
    unsigned eight = (at.row * p.shortcut.pitch + at.column) / 8, is_float = p.shortcut_type == Scalar::kFloat;
    auto from = static_cast<const uint4*>(p.shortcut.data) + (eight << is_float);
    bits[0] = from[0];
    if (is_float) bits[1] = from[1];
  }

  __device__ void add_to(const Plan& p, Eight& y) const {
    Eight x = p.shortcut_type == Scalar::kHalf ? widened(bits[0]) : load_eight(reinterpret_cast<const float*>(bits));
    for_eight([&](int i) { y.of[i] += x.of[i]; });
  }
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

  await_inputs();
#pragma unroll 1
  for (int stage = 0; stage < T::kStages - 1; ++stage, advance(filled)) {
    if (stage < p.stages) {
      filters.load_next(p, filled.from(T::kRows), true);
      windows.prepare(p), windows.load_next(p, filled, true);
    }
    end_stage();
  }
  constexpr int kEights = T::kColumns / 8, kRowsApart = T::kThreads / kEights;
  unsigned own_column = threadIdx.x % kEights * 8, column = first_column + own_column;
  bool has_column = column < unsigned(p.columns) && threadIdx.x < kEights * kRowsApart;
  Eight bias = has_column ? load_eight(p.bias + column) : Eight{};

  constexpr int kTurns = T::kDepth / 16 / T::kSlices;
  unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, slice = warp / (T::kWarpsDown * T::kWarpsAcross);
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

  // By way of shared memory, each thread gets eight neighbouring sums from every slice.
  unsigned row = threadIdx.x / kEights, end = has_column ? min(T::kRows, p.rows - first_row) : 0;
  Shortcut next;
  if (p.shortcut.data && row < end) next.load(p, {p, first_row + row, column});
  await_stages<0>();
  auto parts = reinterpret_cast<float (*)[T::kRows][T::kPitch]>(shared_memory);
#pragma unroll
  for (int i = 0; i < 2 * T::kSquaresDown; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * T::kSquaresAcross; ++j) {
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      float* to = &parts[slice][warp_row + 8 * i + lane / 4][warp_column + 8 * j + lane % 4 * 2];
      *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
    }
  }
  __syncthreads();
#pragma unroll 1
  for (; row < end; row += kRowsApart) {
    Eight y = bias;
#pragma unroll
    for (int other = 0; other < T::kSlices; ++other) {
      Eight part = load_eight(&parts[other][row][own_column]);
      for_eight([&](int i) { y.of[i] += part.of[i]; });
    }
    if (p.shortcut.data && !p.adds_last) next.add_to(p, y);
    activate(y, p.form);
    if (p.shortcut.data) {
      if (p.adds_last) next.add_to(p, y);
      if (row + kRowsApart < end) next.load(p, {p, first_row + row + kRowsApart, column});
    }
    Target at(p, first_row + row, column);
    store_eight(p.result_type, p.y, at.row * p.result_channels.value + at.column, y);
  }
}

int rows_of(const Product& p) { return p.out.batch * p.out.height * p.out.width; }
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

  // For the busiest multiprocessor, in the time that a value takes to load. The numbers are a fit to timings on an
  // H200.
  double cost(const Product& p, int multiprocessors) const {
    int64_t own = ceil_div(blocks(p), multiprocessors), waves = ceil_div(own, blocks_at_once);
    return (waves + 0.7 * (own - waves)) * stages_of(p) * ((rows + columns + rows * columns / 50.0) * depth + 1000);
  }

  Plan plan(const Product& p) const {
    int across = p.form.horizontal.length, side = p.enlargement;
    Divisor firsts = is_planar ? across : p.channels, seconds = is_planar ? p.form.vertical.length : across;
    // clang-format off
    return {p, unsigned(rows_of(p)), unsigned(terms_of(p)), stages_of(p), Term(depth, firsts, seconds), firsts, seconds,
            p.out.width, p.out.height, ceil_div(p.columns, columns), side, p.columns / (side * side)};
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

const Choice& fastest(const Product& p) {
  int device = 0, multiprocessors = 1;
  cudaGetDevice(&device), cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  auto cost = [&](const Choice& c) { return c.is_planar == bool(p.is_planar) ? c.cost(p, multiprocessors) : INFINITY; };
  return *std::min_element(std::begin(kChoices), std::end(kChoices),
                           [&](auto& a, auto& b) { return cost(a) < cost(b); });
}

}  // namespace

cudaError_t product(const Product& p, int32_t tile, cudaStream_t stream) {
  int longest = std::max(p.form.vertical.length, p.form.horizontal.length);
  if (tile >= int(std::size(kChoices)) || longest > kLongestWindow) return cudaErrorInvalidValue;
  const Choice& chosen = tile < 0 ? fastest(p) : kChoices[tile];
  if (chosen.is_planar != bool(p.is_planar)) return cudaErrorNotSupported;
  return launch(chosen.kernel, chosen.blocks(p), chosen.threads, chosen.shared_bytes(p), chosen.plan(p), stream);
}

}  // namespace torch2trt
