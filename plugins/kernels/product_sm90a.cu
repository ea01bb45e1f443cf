// Chooses how a product is cut into boxes on Hopper. The build gives a file with this ending Hopper's own instructions.
#include "product_ending.cuh"

#if CUDART_VERSION >= 12030
#include <dlfcn.h>

#include <iterator>

#include "product_boxes.cuh"

namespace torch2trt {
namespace {

constexpr int kLongestBox = 256, kLongestStride = 8, kTallWidth = 8;
constexpr int kSharedBytes = 228 << 10, kReservedBytes = 1152;  // of a multiprocessor, and by CUDA for each block
constexpr int kMostBytesAlone = 150 << 10;                      // in slots. The rest lets a small kernel start early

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
    // Half a multiprocessor leaves room for another block, which may be the next kernel's. A long sum that could have
    // one to itself takes more, since blocks that start early would otherwise end up in pairs.
    is_alone = blocks <= p.multiprocessors && slices == 1 && own_stages * stage_microseconds() > 1.5;
    slots = slots_in(2);
    if (is_alone || slots < std::min(2, own_stages)) slots = slots_in(1);
    if (is_alone) slots = std::min(slots, std::max(2, kMostBytesAlone / slot_bytes));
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
    double joining = slices == 1 ? 0 : slices == 2 ? 0.52 : 0.52 + 2 * own;
    double wave = tile.blocks_at_once > 1 ? 0.4 : 2.2;  // no other block works while a lone one starts and ends
    double endings = (waves + 0.6 * (own - waves)) * 1.56e-4 * tile.rows * tile.columns;  // neighbours' overlap
    return 1.2 + wave * waves + own * own_stages * stage_microseconds() + endings + joining;
  }

  cudaError_t run(const Product& given, const Problem& p, cudaStream_t stream) const {
    const Window &down = p.form.vertical, &across = p.form.horizontal;
    Pixels copied{box.batch, box.height + extra_lines, box.width};
    unsigned copied_bytes = copied.batch * copied.height * copied.width * 2 * tile.depth + slot_bytes - image_bytes;
    // clang-format off
    Boxes plan{given, box.width, box.height, ceil_div(p.out.width, box.width), ceil_div(p.out.height, box.height),
               ceil_div(p.columns, tile.columns), p.chunks(tile.depth), across.length, slots, unsigned(box.batch),
               unsigned(stages), unsigned(taps), unsigned(down.dilation * kTallWidth * 2 * tile.depth),
               unsigned(slices), unsigned(image_bytes), unsigned(slot_bytes), copied_bytes, p.out};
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
