// One sampler for each filter. It is set up for a target pixel, and then reads that pixel from any plane.
//
// The arithmetic is that of torch's CUDA kernels. Products and sums that decide a pixel or a label are spelled as
// intrinsics, so that no compiler fuses them in another way.
#pragma once

#include "numbers.cuh"

namespace torch2trt {

struct Axis {
  int source, target;
  float step;
  bool is_aligned;

  // Where a blend samples. It is below 0 for the first pixels of an enlargement.
  __host__ __device__ float coordinate(int pixel) const {
    float half = is_aligned ? 0.0f : 0.5f;
    return fmaf(step, pixel + half, -half);
  }
};

struct Pixel {
  int z, y, x;
};

struct Geometry {
  Axis z, y, x;
  Filter filter;
  int rank;

  explicit Geometry(const Resize& resize) : filter(resize.filter), rank(resize.rank) {
    Axis* axes[] = {&z, &y, &x};
    bool is_nearest = filter == Filter::kNearest || filter == Filter::kNearestExact, is_same_size = true;
    for (int i = 0; i < 3; ++i) {
      Axis& axis = *axes[i] = {1, 1, 1.0f, resize.aligns_corners != 0};
      if (i < 3 - rank) continue;
      axis.source = resize.source[i], axis.target = resize.target[i];
      is_same_size &= axis.source == axis.target;
      // Only the 2-D nearest kernel leaves an axis alone when a factor does not change its length.
      if (is_nearest && rank == 2 && axis.source == axis.target) continue;
      if (axis.is_aligned) {
        axis.step = axis.target > 1 ? float(axis.source - 1) / float(axis.target - 1) : 0.0f;
      } else {
        axis.step = resize.step[i] > 0 ? resize.step[i] : float(axis.source) / float(std::max(axis.target, 1));
      }
    }
    if (is_same_size && (filter == Filter::kLinear || filter == Filter::kCubic)) {  // eager copies
      filter = Filter::kNearest;
      z.step = y.step = x.step = 1.0f;
    }
  }

  __host__ __device__ int64_t source_pixels() const { return int64_t(z.source) * y.source * x.source; }
  __host__ __device__ int64_t target_pixels() const { return int64_t(z.target) * y.target * x.target; }
  bool is_addressable() const { return source_pixels() > 0 && std::max(source_pixels(), target_pixels()) <= INT32_MAX; }

  __device__ Pixel pixel(unsigned index) const {
    unsigned row = index / x.target, slice = row / y.target;
    return {int(slice), int(row - slice * y.target), int(index - row * x.target)};
  }
};

struct Nearest {
  int offset;

  __device__ Nearest(const Geometry& g, Pixel p) {
    float shift = g.filter == Filter::kNearestExact ? 0.5f : 0.0f;
    auto pick = [=](Axis axis, int pixel) { return min(int(__fmul_rn(pixel + shift, axis.step)), axis.source - 1); };
    offset = (pick(g.z, p.z) * g.y.source + pick(g.y, p.y)) * g.x.source + pick(g.x, p.x);
  }

  template <typename T>
  __device__ float operator()(const T* plane) const {
    return load(plane + offset);
  }
};

// A tap of weight 0 is read too, since in eager it turns an infinity into NaN.
struct LinearTaps {
  int low, high;
  float low_weight, high_weight;

  LinearTaps() = default;
  __device__ LinearTaps(const Axis& axis, int pixel, int stride) {
    float at = fmaxf(axis.coordinate(pixel), 0.0f);
    int floor = min(int(at), axis.source - 1);
    low = floor * stride, high = min(floor + 1, axis.source - 1) * stride;
    set_weights(at, floor);
  }

  __device__ void set_weights(float at, int floor) {
    high_weight = __fsub_rn(at, floor), low_weight = __fsub_rn(1.0f, high_weight);
  }

  __device__ float blend(float at_low, float at_high) const {
    return __fmaf_rn(low_weight, at_low, __fmul_rn(high_weight, at_high));
  }

  template <typename T>
  __device__ float along(const T* row) const {
    return blend(load(row + low), load(row + high));
  }
};

template <int kRank>
struct Linear {
  LinearTaps z, y, x;

  __device__ Linear(const Geometry& g, Pixel p)
      : z(g.z, p.z, g.y.source * g.x.source), y(g.y, p.y, g.x.source), x(g.x, p.x, 1) {}

  template <typename T>
  __device__ float operator()(const T* plane) const {
    auto in_slice = [&](const T* slice) { return y.blend(x.along(slice + y.low), x.along(slice + y.high)); };
    if (kRank == 1) return x.along(plane);
    return kRank == 2 ? in_slice(plane) : z.blend(in_slice(plane + z.low), in_slice(plane + z.high));
  }
};

__device__ inline float near_lobe(float distance, float a) {
  return __fmaf_rn(__fmul_rn(__fmaf_rn(a + 2, distance, -(a + 3)), distance), distance, 1.0f);
}

__device__ inline float far_lobe(float distance, float a) {
  return __fmaf_rn(__fmaf_rn(__fmaf_rn(a, distance, -5 * a), distance, 8 * a), distance, -4 * a);
}

struct CubicTaps {
  int offsets[4];
  float weights[4];

  __device__ CubicTaps(const Axis& axis, int pixel, int stride) {
    constexpr float a = -0.75f;
    float at = axis.coordinate(pixel), floor = floorf(at), past = __fsub_rn(at, floor), ahead = __fsub_rn(1.0f, past);
    weights[0] = far_lobe(past + 1, a), weights[1] = near_lobe(past, a);
    weights[2] = near_lobe(ahead, a), weights[3] = far_lobe(ahead + 1, a);
    int base = min(int(floor), axis.source);
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) offsets[tap] = max(min(base + tap - 1, axis.source - 1), 0) * stride;
  }

  template <typename Read>
  __device__ float blend(Read read) const {
    float sum = __fmaf_rn(read(offsets[0]), weights[0], __fmul_rn(read(offsets[1]), weights[1]));
    return __fmaf_rn(read(offsets[3]), weights[3], __fmaf_rn(read(offsets[2]), weights[2], sum));
  }
};

struct Cubic {
  CubicTaps y, x;

  __device__ Cubic(const Geometry& g, Pixel p) : y(g.y, p.y, g.x.source), x(g.x, p.x, 1) {}

  template <typename T>
  __device__ float operator()(const T* plane) const {
    return y.blend([&](int row) { return x.blend([&](int column) { return load(plane + (row + column)); }); });
  }
};

struct Area {
  struct Span {
    int start, end;
    __device__ Span(const Axis& axis, int pixel)
        : start(int64_t(pixel) * axis.source / axis.target),
          end(ceil_div(int64_t(pixel + 1) * axis.source, axis.target)) {}
  } z, y, x;
  int height, width;

  __device__ Area(const Geometry& g, Pixel p)
      : z(g.z, p.z), y(g.y, p.y), x(g.x, p.x), height(g.y.source), width(g.x.source) {}

  template <typename T>
  __device__ float operator()(const T* plane) const {
    float sum = 0;
    for (int slice = z.start; slice < z.end; ++slice) {
      for (int row = y.start; row < y.end; ++row) {
        const T* line = plane + (slice * height + row) * width;
        for (int column = x.start; column < x.end; ++column) sum += load(line + column);
      }
    }
    return sum / ((z.end - z.start) * (y.end - y.start) * (x.end - x.start));
  }
};

template <bool kIsCubic>
struct FilterWindow {
  int start, end;
  float centre, step, inverse_stretch, share = 1;

  __device__ static int edge(const Axis& axis, int pixel, float side) {
    return int(__fmaf_rn(pixel + 0.5f, axis.step, side * (kIsCubic ? 2 : 1) * fmaxf(axis.step, 1.0f)) + 0.5f);
  }
  __device__ static int start_of(const Axis& axis, int pixel) { return max(edge(axis, pixel, -1), 0); }
  __device__ static int end_of(const Axis& axis, int pixel) { return min(edge(axis, pixel, 1), axis.source); }

  __device__ FilterWindow(const Axis& axis, int pixel)
      : start(start_of(axis, pixel)), end(end_of(axis, pixel)), centre(pixel + 0.5f), step(axis.step) {
    inverse_stretch = 1 / fmaxf(step, 1.0f);
    float total = 0;
    for (int tap = start; tap < end; ++tap) total += weight(tap);
    if (total != 0) share = 1 / total;
  }

  __device__ float weight(int tap) const {
    float distance = fabsf(__fmul_rn(__fadd_rn(__fmaf_rn(centre, -step, tap), 0.5f), inverse_stretch));
    if (!kIsCubic) return share * fmaxf(1 - distance, 0.0f);
    return share * (distance < 1 ? near_lobe(distance, -0.5f) : far_lobe(fminf(distance, 2.0f), -0.5f));
  }
};

template <bool kIsCubic>
struct Antialiased {
  FilterWindow<kIsCubic> y, x;
  int width;

  __device__ Antialiased(const Geometry& g, Pixel p) : y(g.y, p.y), x(g.x, p.x), width(g.x.source) {}

  template <typename T>
  __device__ float operator()(const T* plane) const {
    constexpr int kRows = 4;  // which share the work of each weight
    float sum = 0;
    for (int row = y.start; row < y.end; row += kRows) {
      float sums[kRows] = {};
#pragma unroll 4
      for (int column = x.start; column < x.end; ++column) {
        float weight = x.weight(column);
#pragma unroll
        for (int i = 0; i < kRows; ++i) sums[i] += weight * load(plane + min(row + i, y.end - 1) * width + column);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) sum += row + i < y.end ? sums[i] * y.weight(row + i) : 0;
    }
    return sum;
  }
};

// The samplers that round as eager does to the last bit. Returns false for another filter.
template <typename Launch>
bool with_bit_exact_sampler(const Geometry& g, Launch launch) {
  if (g.filter == Filter::kNearest || g.filter == Filter::kNearestExact) {
    launch(Type<Nearest>());
  } else if (g.filter == Filter::kLinear) {
    g.rank == 1 ? launch(Type<Linear<1>>()) : g.rank == 2 ? launch(Type<Linear<2>>()) : launch(Type<Linear<3>>());
  } else if (g.filter == Filter::kCubic) {
    launch(Type<Cubic>());
  } else {
    return false;
  }
  return true;
}

}  // namespace torch2trt
