// Brings a product's operands into shared memory, one stage after another. A row is a pixel's window, or a filter.
//
// Working out addresses can cost more than the product. So each copy takes one test and one multiplication.
#pragma once

#include "product_ending.cuh"
#include "tensor_cores.cuh"

namespace torch2trt {

// The number of a sum's term, as three digits of which the first changes fastest.
struct Term {
  unsigned first, second, third;

  __host__ __device__ Term(unsigned number, const Divisor& firsts, const Divisor& seconds)
      : first(firsts.take_remainder(number)), second(seconds.take_remainder(number)), third(number) {}
};

// A product, with what the host can work out for its tiles.
struct Plan : Ending {
  unsigned rows, terms;
  int stages;
  Term step;                // from one stage to the next
  Divisor firsts, seconds;  // of a term's digits
  Divisor height, tiles_across;

  __device__ void advance(Term& term) const {
    term.first += step.first, term.second += step.second, term.third += step.third;
    if (term.first >= firsts.value) term.first -= firsts.value, ++term.second;
    if (term.second >= seconds.value) term.second -= seconds.value, ++term.third;
  }
};

// One place in a window. A term past the last has every bit. Only a window of 16 x 16 can too, and that fills its
// stages.
struct Tap {
  unsigned bits;  // one for its row, and one for its column
  int offset;     // in pixels

  __device__ Tap(const Plan& p, unsigned down, unsigned across, bool exists)
      : bits(exists ? 1u << kLongestWindow << down | 1u << across : ~0u),
        offset(down * p.form.vertical.dilation * p.in.width + across * p.form.horizontal.dilation) {}
};

// Where the window of one pixel of the result begins, which may be in the padding.
struct Corner {
  unsigned inside;  // the bits of the taps that are not
  int pixel;

  Corner() = default;
  __device__ Corner(const Plan& p, unsigned row, int planes) {
    const Window &down = p.form.vertical, &across = p.form.horizontal;
    unsigned image = row;
    int x = p.width.take_remainder(image) * across.stride - across.padding;
    int y = p.height.take_remainder(image) * down.stride - down.padding;
    pixel = (image * planes * p.in.height + y) * p.in.width + x;
    inside = row < p.rows ? taps(down, y, p.in.height) << kLongestWindow | taps(across, x, p.in.width) : 0;
  }

  __device__ static unsigned taps(const Window& window, int start, unsigned length) {
    unsigned bits = (1u << window.length) - 1;
    if (start >= 0 && unsigned(start + (window.length - 1) * window.dilation) < length) return bits;
#pragma unroll 1
    for (int tap = 0; tap < window.length; ++tap)
      bits ^= unsigned(unsigned(start + tap * window.dilation) >= length) << tap;
    return bits;
  }

  __device__ bool has(unsigned tap_bits) const { return !(tap_bits & ~inside); }
};

// In one instruction. The compiler would rearrange it into four.
__device__ inline const void* moved(const void* start, int steps, int bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(start) : "r"(steps), "r"(bytes));
  return start;
}

// Each thread copies the same eight of several rows.
template <typename Tile, int kRows>
struct Share {
  static constexpr int kEights = Tile::kDepth / 8, kRowsApart = Tile::kThreads / kEights;
  static constexpr int kCount = (kRows + kRowsApart - 1) / kRowsApart;
  static_assert(kRowsApart % 8 == 0, "so that its rows are shuffled alike");

  __device__ static unsigned eight() { return threadIdx.x % kEights; }
  __device__ static unsigned row(int i) { return threadIdx.x / kEights + i * kRowsApart; }

  template <typename Each>
  __device__ static void for_rows(Each each) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i + 1) * kRowsApart <= kRows || row(i) < kRows) each(i);
    }
  }

  __device__ static unsigned address(SharedRows<Tile::kDepth> to, int i) {
    return to.from(i * kRowsApart).address + to.place(row(0), eight());
  }
};

template <typename Tile>
struct Filters {
  using Own = Share<Tile, Tile::kColumns>;
  static constexpr bool kAreFew =
      Tile::kDepth <= 32;  // then every block would queue for the same lines of the L2 cache
  unsigned first, term = 8 * Own::eight();

  __device__ void load_next(const Plan& p, SharedRows<Tile::kDepth> to, bool is_wanted) {
    auto from = moved(p.weights, term, 2);
    unsigned end = term < p.terms ? p.columns : 0;
    Own::for_rows([&](int i) {
      unsigned filter = first + Own::row(i);
      start_copy<kAreFew>(Own::address(to, i), moved(from, filter, 2 * p.terms), filter < end, is_wanted);
    });
    term += Tile::kDepth;
  }
};

// The terms go by channel, then across the window, then down it.
template <typename Tile>
struct Windows {
  using Own = Share<Tile, Tile::kRows>;
  Corner corners[Own::kCount];
  Term term;
  Channels source;
  unsigned first_channel = 0;  // of that source

  __device__ Windows(const Plan& p, unsigned first)
      : term(8 * Own::eight(), p.firsts, p.seconds), source(p.sources[0]) {
    Own::for_rows([&](int i) { corners[i] = Corner(p, first + Own::row(i), 1); });
  }

  __device__ void load_next(const Plan& p, SharedRows<Tile::kDepth> to, bool is_wanted) {
    Tap tap(p, term.third, term.second, term.third < unsigned(p.form.vertical.length));
    int pitch = 2 * source.pitch;
    auto from = moved(moved(source.data, term.first - first_channel, 2), tap.offset, pitch);
    Own::for_rows([&](int i) {
      start_copy(Own::address(to, i), moved(from, corners[i].pixel, pitch), corners[i].has(tap.bits), is_wanted);
    });
    p.advance(term);
  }

  __device__ void prepare(const Plan& p) {
    if (term.first - first_channel >= unsigned(source.count)) {
      first_channel = 0, source = p.sources[0];
      for (int next = 1; term.first - first_channel >= unsigned(source.count); ++next) {
        first_channel += source.count, source = p.sources[next];
      }
    }
  }
};

// The terms go across the window, then down it, then by channel. A thread has one row, so neighbours read neighbours.
// Those that read the same terms each work out one of them.
template <typename Tile>
struct PlanarWindows {
  static constexpr int kOwnTerms = Tile::kDepth * Tile::kRows / Tile::kThreads;
  static_assert(kOwnTerms <= 32 && kOwnTerms <= Tile::kRows);
  Corner corner;
  Term term;

  __device__ static unsigned row() { return threadIdx.x % Tile::kRows; }
  __device__ static unsigned first_term() { return threadIdx.x / Tile::kRows * kOwnTerms; }

  __device__ PlanarWindows(const Plan& p, unsigned first)
      : corner(p, first + row(), p.channels), term(first_term() + threadIdx.x % kOwnTerms, p.firsts, p.seconds) {}

  __device__ void load_next(const Plan& p, SharedRows<Tile::kDepth> to, bool is_wanted) {
    if (!is_wanted) return;
    Tap tap(p, term.second, term.first, term.third < unsigned(p.channels));
    tap.offset += term.third * p.in.height * p.in.width;
    p.source_type == Scalar::kHalf ? load_as<__half>(p, tap, to) : load_as<float>(p, tap, to);
    p.advance(term);
  }

  __device__ void prepare(const Plan&) {}

  template <typename T>
  __device__ void load_as(const Plan& p, Tap tap, SharedRows<Tile::kDepth> to) {
    auto from = static_cast<const T*>(p.sources[0].data) + corner.pixel;
    T values[kOwnTerms];
#pragma unroll
    for (int i = 0; i < kOwnTerms; ++i) {
      int offset = __shfl_sync(~0u, tap.offset, i, kOwnTerms);
      values[i] = corner.has(__shfl_sync(~0u, tap.bits, i, kOwnTerms))
                      ? *static_cast<const T*>(moved(from, offset, sizeof(T)))
                      : T(0.f);
    }
#pragma unroll
    for (int n = 0; n < kOwnTerms / 8; ++n) {
      Eight eight;
      for_eight([&](int i) { eight.of[i] = values[8 * n + i]; });
      auto address = __cvta_shared_to_generic(to.address + to.place(row(), first_term() / 8 + n));
      *static_cast<uint4*>(address) = narrowed(eight);
    }
  }
};

}  // namespace torch2trt
