// What the two kernels of a product share. That is mostly the way from finished sums to their place in the result.
#pragma once

#include "tensor_cores.cuh"

namespace torch2trt {

__host__ __device__ inline int rows_of(const Product& p) { return p.out.batch * p.out.height * p.out.width; }

// A product, with the divisions that lead to a place in its result.
struct Ending : Product {
  Divisor width, side, result_channels;

  Ending(const Product& p)
      : Product(p), width(p.out.width), side(p.enlargement), result_channels(p.columns / (side.value * side.value)) {}
};

// The first blocks share the work. The L2 cache is seldom large enough to keep a model's weights from call to call.
__device__ inline void prefetch_weights(const Product& p, unsigned terms) {
  constexpr unsigned kMostBytes = 8 << 20, kFirstBlocks = 128;
  if (blockIdx.x >= kFirstBlocks) return;
  unsigned own = blockIdx.x * blockDim.x + threadIdx.x, threads = min(gridDim.x, kFirstBlocks) * blockDim.x;
  prefetch(p.weights, 2 * min(terms * p.columns, kMostBytes / 2), own, threads);
  prefetch(p.bias, 4 * p.columns, own, threads);
}

// A tile's sums in shared memory. The first halves of a row's eights lie together, so no access meets a bank twice.
template <int kColumns>
struct SharedSums {
  static constexpr int kSecondHalves = kColumns / 2 + 4, kPitch = kColumns + 8;
  float* start;

  // A warp's share of 16 x 8 of them.
  __device__ void put(unsigned first_row, unsigned eight, const Sums& sums) const {
    unsigned lane = threadIdx.x % 32;
    float* to = address(first_row + lane / 4, eight) + lane % 4 / 2 * kSecondHalves + lane % 2 * 2;
    *reinterpret_cast<float2*>(to) = {sums[0], sums[1]};
    *reinterpret_cast<float2*>(to + 8 * kPitch) = {sums[2], sums[3]};
  }

  __device__ float* address(unsigned row, unsigned eight) const { return start + row * kPitch + 4 * eight; }

  __device__ static void add(Eight& y, const float* from) {
    float4 a = *reinterpret_cast<const float4*>(from), b = *reinterpret_cast<const float4*>(from + kSecondHalves);
    Eight x{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    for_eight([&](int i) { y.of[i] += x.of[i]; });
  }
};

// A thread finishes the same eight columns of several rows. A block has too few warps to hide a branch or a load, so it
// takes a few rows through each step together. `PixelOf` gives a row's pixel, or -1.
template <int kRows, int kColumns, int kThreads, typename PixelOf>
class Finisher {
 public:
  static constexpr int kEights = kColumns / 8, kRowsApart = kThreads / kEights;
  static constexpr int kTurns = ceil_div(kRows, kRowsApart), kAtOnce = ceil_div(kTurns, ceil_div(kTurns, 4));
  // Whether there are registers to hold the first shortcuts while the sums are made.
  static constexpr bool kCanStartEarly = kTurns <= 4;

  // Of the rows, it takes those that leave `first_row` when divided by `step`.
  __device__ Finisher(const Ending& p, unsigned first_column, PixelOf pixel_of, unsigned first_row = 0,
                      unsigned step = 1)
      : p_(p), pixel_of_(pixel_of), step_(kRowsApart * step), column_(first_column + 8 * eight()) {
    bool has_column = column_ < unsigned(p.columns) && threadIdx.x < kEights * kRowsApart;
    row_ = has_column ? threadIdx.x / kEights * step + first_row : kRows;
  }

  __device__ static unsigned eight() { return threadIdx.x % kEights; }

  __device__ bool has(int i) const { return pixels_[i] >= 0; }

  __device__ void start_loads() {
    if (row_ < kRows) bias_ = load_eight(p_.bias + column_);
    take_rows();
  }

  // For a tile that cannot start early.
  __device__ void prefetch_shortcuts() const {
    if (!p_.shortcut.data || p_.side.value > 1 || eight() % 4) return;
    unsigned size = p_.shortcut_type == Scalar::kFloat ? 4 : 2;
#pragma unroll 1
    for (unsigned row = row_; row < kRows; row += step_) {
      int pixel = pixel_of_(row);
      if (pixel >= 0)
        prefetch(static_cast<const char*>(p_.shortcut.data) + size_t(pixel * p_.shortcut.pitch + column_) * size, 1, 0,
                 1);
    }
  }

  // `add_sums` is given the values, and their rows in the tile.
  template <typename AddSums>
  __device__ void finish(AddSums add_sums) {
#pragma unroll 1
    while (row_ < kRows) {
      Eight y[kAtOnce];
      unsigned rows[kAtOnce];
      for_rows([&](int i) { y[i] = bias_, rows[i] = min(row(i), kRows - 1); });
      add_sums(y, rows);
      if (p_.shortcut.data && !p_.adds_last) add_shortcuts(y);
      activate(y, p_.form);
      if (p_.shortcut.data && p_.adds_last) add_shortcuts(y);
      p_.result_type == Scalar::kHalf ? store<Scalar::kHalf>(y) : store<Scalar::kFloat>(y);
      if (kTurns == kAtOnce || (row_ = row(kAtOnce)) >= kRows) return;
      take_rows();
    }
  }

  template <typename Each>
  __device__ static void for_rows(Each each) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) each(i);
  }

 private:
  __device__ unsigned row(int i) const { return row_ + i * step_; }

  // The shortcuts are not touched until they are added, so that their loads need not be waited for.
  __device__ void take_rows() {
    for_rows([&](int i) { pixels_[i] = row(i) < kRows ? pixel_of_(row(i)) : -1; });
    own_column_ = column_;
    if (p_.side.value > 1) spread_over_squares();
    for_rows([&](int i) { shortcuts_[i] = {}; });
    if (p_.shortcut.data) for_rows([&](int i) { shortcuts_[i] = shortcut(i, 0); });
  }

  __device__ void spread_over_squares() {
    unsigned side = p_.side.value, down = column_;
    own_column_ = p_.result_channels.take_remainder(down);
    unsigned across = p_.side.take_remainder(down);
    for_rows([&](int i) {
      unsigned line = pixels_[i], x = p_.width.take_remainder(line);
      if (pixels_[i] >= 0) pixels_[i] = ((line * side + down) * p_.out.width + x) * side + across;
    });
  }

  // Eight halves, or one of two fours of floats.
  __device__ uint4 shortcut(int i, int part) const {
    unsigned eight = (pixels_[i] * p_.shortcut.pitch + own_column_) / 8, is_float = p_.shortcut_type == Scalar::kFloat;
    return has(i) ? static_cast<const uint4*>(p_.shortcut.data)[(eight << is_float) + part] : uint4{};
  }

  __device__ void add_shortcuts(Eight (&y)[kAtOnce]) const {
    auto add = [&](int i, const Eight& x) { for_eight([&](int n) { y[i].of[n] += x.of[n]; }); };
    if (p_.shortcut_type == Scalar::kHalf) return for_rows([&](int i) { add(i, widened(shortcuts_[i])); });
    for_rows([&](int i) {
      uint4 bits[] = {shortcuts_[i], shortcut(i, 1)};  // which came into the cache with the first
      add(i, load_eight(reinterpret_cast<const float*>(bits)));
    });
  }

  template <Scalar kType>
  __device__ void store(const Eight (&y)[kAtOnce]) const {
    for_rows([&](int i) {
      if (pixels_[i] >= 0) store_eight(kType, p_.y, pixels_[i] * p_.result_channels.value + own_column_, y[i]);
    });
  }

  const Ending& p_;
  PixelOf pixel_of_;
  unsigned step_, column_, own_column_, row_;
  int pixels_[kAtOnce];
  uint4 shortcuts_[kAtOnce];
  Eight bias_{};
};

// With a `variant` of -1 it takes the one that should be fastest. It gives cudaErrorNotSupported, having done nothing,
// where that does not suit the product or would take more than `microseconds`.
cudaError_t product_on_hopper(const Product&, int variant, double microseconds, cudaStream_t);

}  // namespace torch2trt
