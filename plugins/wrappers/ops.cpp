// The plugins: their settings, their shapes, and the kernel that each calls. They register as the library loads.
//
// Engines store these settings and the workspace's size, so a change to either needs a new plugin version beside
// this one.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "../kernels/kernels.h"
#include "plugin.h"

namespace torch2trt {
namespace {

// TensorRT 8 has no int64, so its caller would widen labels in a second pass. It can instead offer memory for them.
struct Offer {
  const void* output;  // of the engine
  void* wide;
  bool is_taken;
};

thread_local Offer* offers;
thread_local int32_t offer_count;

Indices indices_for(void* output) {
  for (Offer* offer = offers; offer != offers + offer_count; ++offer) {
    if (offer->output == output) return offer->is_taken = true, Indices{offer->wide, true};
  }
  return {output, false};
}

bool has_short_axes(const Dims& dims) {
  return std::all_of(dims.d, dims.d + dims.nbDims, [](int64_t length) { return length <= INT32_MAX; });
}

void reduce_axis(DimsExprs& shape, int axis, bool keeps_axis, IExprBuilder& builder) {
  shape.d[axis] = builder.constant(1);
  if (keeps_axis) return;
  std::copy(shape.d + axis + 1, shape.d + shape.nbDims, shape.d + axis);
  --shape.nbDims;
}

// Completes an op whose floats all have one type. Its outputs are values, indices and a count, where it gives them.
template <typename Op>
struct OfOneType : Op {
  int outputs() const { return Op::kGivesValues + Op::kGivesIndices + Op::kGivesCount; }
  Port input(int at) const { return port(Op::is_float_input(at)); }
  Port output(int at) const { return port(at < Op::kGivesValues); }
  Port port(bool is_float) const {
    return {!is_float ? DataType::kINT32 : Op::is_half ? DataType::kHALF : DataType::kFLOAT};
  }

  bool find_shape(DimsExprs& shape, int output, const DimsExprs* in, int count, IExprBuilder& builder) const {
    if (!Op::takes_inputs(count) || !Op::set_shape(shape, count > 1 ? &in[1] : nullptr, builder)) return false;
    if (Op::kGivesCount && output == outputs() - 1) shape.nbDims = 1, shape.d[0] = builder.constant(1);
    return true;
  }

  cudaError_t enqueue(const Call& call) const {
    if (call.in[0].type != port(true).type || !Op::accepts(call.in)) return cudaErrorInvalidValue;
    return Op::run(call.in[0].dims, call.out[0].dims, call.x, call.y, call.workspace, call.stream);
  }
};

// What most ops are like. The first input has the data. A plugin cannot read a shape tensor, so sizes that vary come
// as the shape [0, sizes...] of an empty second input.
struct OfOneTensor {
  static constexpr bool kGivesCount = false;

  bool is_float_input(int) const { return true; }
  bool accepts(const PluginTensorDesc*) const { return true; }
  bool takes_inputs(int count) const { return count == 1 || count == 2; }
};

// The settings that both resizing plugins start with.
struct Resizing : OfOneTensor {
  int32_t is_half;
  Filter filter;
  int32_t aligns_corners, size[3];
  float step[3];

  size_t workspace(const Dims&) const { return 0; }

  bool set_size(DimsExprs& shape, const DimsExprs* like, IExprBuilder& builder) const {
    int rank = shape.nbDims - 2;
    if (!takes(rank) || (like && like->nbDims != rank + 1)) return false;
    for (int i = 0; i < rank; ++i) shape.d[2 + i] = like ? like->d[1 + i] : builder.constant(size[3 - rank + i]);
    return true;
  }

  bool describe(const Dims& in, const Dims& out, Resize& resize) const {
    resize = {filter, aligns_corners, in.nbDims - 2, {}, {}, {step[0], step[1], step[2]}};
    if (!takes(resize.rank) || out.nbDims <= resize.rank || !has_short_axes(in) || !has_short_axes(out)) return false;
    for (int back = 1; back <= resize.rank; ++back) {
      resize.source[3 - back] = in.d[in.nbDims - back], resize.target[3 - back] = out.d[out.nbDims - back];
    }
    return true;
  }

  bool takes(int rank) const {
    return filter == Filter::kCubic || filter > Filter::kArea ? rank == 2 : 1 <= rank && rank <= 3;
  }
};

#define RESIZING_FIELDS(last_filter)                                                                            \
  {"is_half", 0, 1}, {"filter", 0, int(last_filter)}, {"aligns_corners", 0, 1}, {"depth", 0, INT32_MAX},        \
      {"height", 0, INT32_MAX}, {"width", 0, INT32_MAX}, {"depth_step", 0, FLT_MAX, PluginFieldType::kFLOAT32}, \
      {"height_step", 0, FLT_MAX, PluginFieldType::kFLOAT32}, {                                                 \
    "width_step", 0, FLT_MAX, PluginFieldType::kFLOAT32                                                         \
  }

struct ResizeOp : Resizing {
  static constexpr const char* kName = "Torch2trtResize";
  static constexpr bool kGivesValues = true, kGivesIndices = false;
  static constexpr Field kFields[] = {RESIZING_FIELDS(Filter::kAntialiasedCubic)};

  bool set_shape(DimsExprs& shape, const DimsExprs* like, IExprBuilder& builder) const {
    return set_size(shape, like, builder);
  }

  cudaError_t run(const Dims& in, const Dims& out, Inputs x, void* const* y, void*, cudaStream_t stream) const {
    Resize form;
    if (!describe(in, out, form)) return cudaErrorInvalidValue;
    return resize(Scalar(is_half), *x, volume(in, 0, 2), form, y[0], stream);
  }
};

struct ResizeArgmaxOp : Resizing {
  Contest contest;
  int32_t keeps_axis;

  static constexpr const char* kName = "Torch2trtResizeArgmax";
  static constexpr bool kGivesValues = false, kGivesIndices = true;
  static constexpr Field kFields[] = {RESIZING_FIELDS(Filter::kCubic), {"largest", 0, 1},
                                      {"rounds_scores", 0, 1},         {"softmax", 0, int(Softmax::kLog)},
                                      {"rounds_softmax", 0, 1},        {"keeps_axis", 0, 1}};

  bool set_shape(DimsExprs& shape, const DimsExprs* like, IExprBuilder& builder) const {
    if (!set_size(shape, like, builder)) return false;
    reduce_axis(shape, 1, keeps_axis, builder);
    return true;
  }

  cudaError_t run(const Dims& in, const Dims& out, Inputs x, void* const* y, void*, cudaStream_t stream) const {
    Resize form;
    if (!describe(in, out, form)) return cudaErrorInvalidValue;
    return resize_argmax(Scalar(is_half), *x, in.d[0], in.d[1], form, contest, indices_for(y[0]), stream);
  }
};

struct ArgmaxOp : OfOneTensor {
  int32_t is_half, axis, largest, keeps_axis;

  static constexpr const char* kName = "Torch2trtArgmax";
  static constexpr bool kGivesValues = false, kGivesIndices = true;
  static constexpr Field kFields[] = {
      {"is_half", 0, 1}, {"axis", 0, Dims::MAX_DIMS - 1}, {"largest", 0, 1}, {"keeps_axis", 0, 1}};

  size_t workspace(const Dims&) const { return kArgmaxWorkspace; }

  bool set_shape(DimsExprs& shape, const DimsExprs*, IExprBuilder& builder) const {
    if (axis >= shape.nbDims) return false;
    reduce_axis(shape, axis, keeps_axis, builder);
    return true;
  }

  cudaError_t run(const Dims& in, const Dims& out, Inputs x, void* const* y, void* scratch, cudaStream_t stream) const {
    if (axis >= in.nbDims || !has_short_axes(in)) return cudaErrorInvalidValue;
    int64_t outer = volume(in, 0, axis), inner = volume(in, axis + 1, in.nbDims);
    if (outer * inner != volume(out, 0, out.nbDims)) return cudaErrorInvalidValue;
    return argmax(Scalar(is_half), *x, outer, in.d[axis], inner, largest, indices_for(y[0]), scratch, stream);
  }
};

// Along the last axis.
struct TopKOp : OfOneTensor {
  int32_t is_half, k, largest;

  static constexpr const char* kName = "Torch2trtTopK";
  static constexpr bool kGivesValues = true, kGivesIndices = true;
  static constexpr Field kFields[] = {{"is_half", 0, 1}, {"k", 0, INT32_MAX}, {"largest", 0, 1}};

  size_t workspace(const Dims& in) const {
    int last = in.nbDims - 1;
    return last < 0 ? 0 : topk_workspace(volume(in, 0, last), in.d[last], k ? k : in.d[last]);  // 0: k varies
  }

  bool set_shape(DimsExprs& shape, const DimsExprs* like, IExprBuilder& builder) const {
    if (shape.nbDims < 1 || (like && like->nbDims != 2)) return false;
    shape.d[shape.nbDims - 1] = like ? like->d[1] : builder.constant(k);
    return true;
  }

  cudaError_t run(const Dims& in, const Dims& out, Inputs x, void* const* y, void* scratch, cudaStream_t stream) const {
    int last = in.nbDims - 1;
    if (last < 0 || !has_short_axes(in)) return cudaErrorInvalidValue;
    return topk(Scalar(is_half), *x, volume(in, 0, last), in.d[last], out.d[last], largest, y[0],
                static_cast<int32_t*>(y[1]), scratch, stream);
  }
};

// Its inputs are the boxes and the scores, and then the labels and the count of real rows, where it has them.
struct NmsOp {
  int32_t is_half;
  Suppression suppression;
  int32_t is_counted;

  static constexpr const char* kName = "Torch2trtNms";
  static constexpr bool kGivesValues = false, kGivesIndices = true, kGivesCount = true;
  static constexpr Field kFields[] = {{"is_half", 0, 1},
                                      {"threshold", -INFINITY, INFINITY, PluginFieldType::kFLOAT32},
                                      {"rounds", 0, 1},
                                      {"labels", 0, int(Labels::kFloats)},
                                      {"most_shifted", 0, INT32_MAX},
                                      {"is_counted", 0, 1}};

  int inputs_with_rows() const { return suppression.labels == Labels::kNone ? 2 : 3; }
  bool takes_inputs(int count) const { return count == inputs_with_rows() + is_counted; }
  bool is_float_input(int at) const { return at < (suppression.labels == Labels::kFloats ? 3 : 2); }
  size_t workspace(const Dims& in) const { return nms_workspace(std::clamp<int64_t>(in.d[0], 0, INT32_MAX)); }

  // Each input's dynamic length is its own, so TensorRT does not hold them equal.
  bool accepts(const PluginTensorDesc* in) const {
    auto length = [&](int at) { return volume(in[at].dims, 0, in[at].dims.nbDims); };
    int64_t rows = in[0].dims.d[0];
    return length(0) == 4 * rows && length(1) == rows && length(inputs_with_rows() - 1) == rows &&
           has_short_axes(in[0].dims) && (!is_counted || length(inputs_with_rows()) == 1);
  }

  bool set_shape(DimsExprs& shape, const DimsExprs*, IExprBuilder&) const { return --shape.nbDims == 1; }

  cudaError_t run(const Dims& in, const Dims&, Inputs x, void* const* y, void* scratch, cudaStream_t stream) const {
    const void* labels = suppression.labels == Labels::kNone ? nullptr : x[2];
    auto count = is_counted ? static_cast<const int32_t*>(x[inputs_with_rows()]) : nullptr;
    return nms(Scalar(is_half), x[0], x[1], labels, count, in.d[0], suppression, static_cast<int32_t*>(y[0]),
               static_cast<int32_t*>(y[1]), scratch, stream);
  }
};

PluginRegistrar<Creator<OfOneType<ResizeOp>>> resize_registrar;
PluginRegistrar<Creator<OfOneType<ResizeArgmaxOp>>> resize_argmax_registrar;
PluginRegistrar<Creator<OfOneType<ArgmaxOp>>> argmax_registrar;
PluginRegistrar<Creator<OfOneType<TopKOp>>> topk_registrar;
PluginRegistrar<Creator<OfOneType<NmsOp>>> nms_registrar;

}  // namespace

// They hold for this thread's enqueues, until the next call. An output whose offer is taken is not written, so no
// layer may read it.
extern "C" __attribute__((visibility("default"))) void torch2trt_offer_int64(Offer* given, int32_t count) {
  offers = given, offer_count = count;
}

}  // namespace torch2trt
