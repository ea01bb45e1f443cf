// The plugins of kernels/layers.h. As in ops.cpp, a change to their settings needs a new plugin version.
#include "../kernels/layers.h"

#include <algorithm>
#include <cfloat>

#include "plugin.h"

namespace torch2trt {
namespace {

constexpr int kMostInputs = kMostSources + 2;

template <typename Shape>
Shape with_channels_last(Shape shape) {
  std::rotate(shape.d + 1, shape.d + 2, shape.d + 4);
  return shape;
}

// A tensor as it lies in memory.
struct Operand {
  Dims shape;
  const void* data;
  Scalar type;

  int32_t channels() const { return shape.d[shape.nbDims - 1]; }
  int32_t rows() const { return volume(shape, 0, shape.nbDims - 1); }
  int32_t size() const { return rows() * channels(); }
  const float* floats() const { return static_cast<const float*>(data); }

  Pixels pixels() const {
    return shape.nbDims == 4 ? Pixels{int32_t(shape.d[0]), int32_t(shape.d[1]), int32_t(shape.d[2])}
                             : Pixels{1, 1, rows()};
  }

  // Whether it has these channels, which `part` then stands for.
  bool find(int32_t first, int32_t count, Channels& part) const {
    part = {static_cast<const char*>(data) + first * (type == Scalar::kHalf ? 2 : 4), count, channels()};
    return (first | count | channels()) % 8 == 0 && first <= channels() - count;
  }
};

// The settings that all of these start with. An image is NCHW to TensorRT, and is kept with its channels last.
template <typename Op>
struct OnChannels {
  int32_t inputs, images, floats;  // the last two have a bit for each input
  int32_t gives_image, gives_half, gives_float;

  int outputs() const { return gives_half + gives_float; }
  size_t workspace(const Dims&) const { return 0; }

  Port input(int at) const {
    return {floats >> at & 1 ? DataType::kFLOAT : DataType::kHALF,
            images >> at & 1 ? TensorFormat::kHWC8 : TensorFormat::kLINEAR};
  }

  Port output(int at) const {
    return {at < gives_half ? DataType::kHALF : DataType::kFLOAT,
            gives_image ? TensorFormat::kHWC8 : TensorFormat::kLINEAR};
  }

  bool find_shape(DimsExprs& shape, int, const DimsExprs* in, int count, IExprBuilder& builder) const {
    for (int at = 0; at < count; ++at) {
      if (in[at].nbDims < 1 || (images >> at & 1 && in[at].nbDims != 4)) return false;
    }
    shape = images & 1 ? with_channels_last(in[0]) : in[0];
    if (count != inputs || !op().set_shape(shape, in, builder)) return false;
    if (gives_image) std::rotate(shape.d + 1, shape.d + 3, shape.d + 4);
    return !gives_image || shape.nbDims == 4;
  }

  cudaError_t enqueue(const Call& call) const {
    Operand x[kMostInputs], y[2];
    bool fits = outputs();
    auto described = [&](const PluginTensorDesc& given, Port port, const void* data) {
      fits &= given.type == port.type && volume(given.dims, 0, given.dims.nbDims) <= INT32_MAX;
      fits &= reinterpret_cast<uintptr_t>(data) % 16 == 0;
      Dims shape = port.format == TensorFormat::kHWC8 ? with_channels_last(given.dims) : given.dims;
      return Operand{shape, data, Scalar(port.type == DataType::kHALF)};
    };
    for (int at = 0; at < inputs; ++at) x[at] = described(call.in[at], input(at), call.x[at]);
    for (int at = 0; at < outputs(); ++at) y[at] = described(call.out[at], output(at), call.y[at]);
    if (!fits) return cudaErrorInvalidValue;
    return y[0].size() ? op().run(x, y[0], call.y, call.stream) : cudaSuccess;
  }

 private:
  const Op& op() const { return static_cast<const Op&>(*this); }
};

// clang-format off
#define CHANNELS_FIELDS                                                            \
  {"inputs", 2, kMostInputs}, {"images", 0, INT32_MAX}, {"floats", 0, INT32_MAX}, \
  {"gives_image", 0, 1}, {"gives_half", 0, 1}, {"gives_float", 0, 1}
#define WINDOW_FIELDS(axis)                                                                     \
  {axis "_length", 1, INT16_MAX}, {axis "_stride", 1, INT16_MAX}, {axis "_padding", 0, INT16_MAX}, \
  {axis "_dilation", 1, INT16_MAX}
#define CONVOLVING_FIELDS                                                                       \
  WINDOW_FIELDS("vertical"), WINDOW_FIELDS("horizontal"), {"activation", 0, int(Activation::kTanhGelu)}, \
  {"slope", -FLT_MAX, FLT_MAX, PluginFieldType::kFLOAT32}, {"gain", 1, FLT_MAX, PluginFieldType::kFLOAT32}
// clang-format on

void convolve_shape(DimsExprs& shape, const Convolving& form, int32_t enlargement, IExprBuilder& builder) {
  auto step = [&](const IDimensionExpr*& length, DimensionOperation operation, int32_t number, int32_t neutral) {
    if (number != neutral) length = builder.operation(operation, *length, *builder.constant(number));
  };
  for (int axis = 1; shape.nbDims == 4 && axis < 3; ++axis) {
    auto [length, stride, padding, dilation] = axis == 1 ? form.vertical : form.horizontal;
    step(shape.d[axis], DimensionOperation::kSUM, 2 * padding - dilation * (length - 1) - 1 + stride, 0);
    step(shape.d[axis], DimensionOperation::kFLOOR_DIV, stride, 1);
    step(shape.d[axis], DimensionOperation::kPROD, enlargement, 1);
  }
}

// Its inputs are the sources, any shortcut, and one of float32: the weights as pairs of halves, and then the bias.
struct ProductOp : OnChannels<ProductOp> {
  Convolving form;
  int32_t channels, first_channel;  // it reads all of each source, but for a lone one
  int32_t is_planar, enlargement;
  int32_t has_shortcut, shortcut_channel, adds_last;

  static constexpr const char* kName = "Torch2trtProduct";
  static constexpr Field kFields[] = {CHANNELS_FIELDS,
                                      CONVOLVING_FIELDS,
                                      {"channels", 1, INT32_MAX},
                                      {"first_channel", 0, INT32_MAX},
                                      {"is_planar", 0, 1},
                                      {"enlargement", 1, INT16_MAX},
                                      {"has_shortcut", 0, 1},
                                      {"shortcut_channel", 0, INT32_MAX},
                                      {"adds_last", 0, 1}};

  int64_t pairs_in_a_column() const {
    return (int64_t(channels) * form.vertical.length * form.horizontal.length + 7) / 8 * 4;
  }

  bool set_shape(DimsExprs& shape, const DimsExprs* in, IExprBuilder& builder) const {
    const IDimensionExpr* learned = in[inputs - 1].d[0];
    if (!learned->isConstant() || (is_planar && shape.nbDims != 4)) return false;
    if (is_planar) shape = with_channels_last(shape);
    convolve_shape(shape, form, enlargement, builder);
    int64_t columns = learned->getConstantValue() / (pairs_in_a_column() + 1);
    shape.d[shape.nbDims - 1] = builder.constant(columns / (enlargement * enlargement));
    return true;
  }

  cudaError_t run(Operand* x, const Operand& y, void* const* outputs, cudaStream_t stream) const {
    const Operand& learned = x[inputs - 1];
    int sources = inputs - 1 - has_shortcut, found = 0;
    if (is_planar) x->shape = with_channels_last(x->shape);
    Product p{form, x->pixels(), y.pixels()};
    p.out.height /= enlargement, p.out.width /= enlargement;
    p.channels = channels, p.columns = y.channels() * enlargement * enlargement;
    p.is_planar = is_planar, p.enlargement = enlargement;
    p.source_type = x->type, p.shortcut_type = x[sources].type, p.result_type = y.type, p.adds_last = adds_last;
    p.weights = learned.data, p.bias = learned.floats() + pairs_in_a_column() * p.columns, p.y = *outputs;
    p.has_ready_weights = NV_TENSORRT_MAJOR == 8;  // none of whose own kernels lets the next one start early

    bool fits = sources <= kMostSources && y.channels() % 8 == 0 && learned.type == Scalar::kFloat;
    for (int at = 0; fits && at < sources; found += p.sources[at++].count) {
      bool has_them = x[at].find(first_channel, sources == 1 ? channels : x[at].channels(), p.sources[at]);
      fits = is_planar ? x[at].channels() == channels : has_them && x[at].type == Scalar::kHalf;
      fits &= x[at].rows() == x->rows();
    }
    if (has_shortcut)
      fits &= x[sources].find(shortcut_channel, y.channels(), p.shortcut) && x[sources].rows() == y.rows();
    fits &= found == channels && learned.size() == (pairs_in_a_column() + 1) * p.columns;
    return fits ? product(p, -1, stream) : cudaErrorInvalidValue;
  }
};

// Its inputs are the image, and the weights and bias as for a product.
struct DepthwiseOp : OnChannels<DepthwiseOp> {
  Convolving form;

  static constexpr const char* kName = "Torch2trtDepthwise";
  static constexpr Field kFields[] = {CHANNELS_FIELDS, CONVOLVING_FIELDS};

  bool set_shape(DimsExprs& shape, const DimsExprs*, IExprBuilder& builder) const {
    convolve_shape(shape, form, 1, builder);
    return shape.nbDims == 4;
  }

  cudaError_t run(Operand* x, const Operand& y, void* const* outputs, cudaStream_t stream) const {
    int32_t channels = x->channels();
    int64_t pairs = int64_t(channels) / 2 * form.vertical.length * form.horizontal.length;
    bool fits = channels % 8 == 0 && inputs == 2 && floats == 2 && y.type == Scalar::kHalf;
    if (!fits || x[1].size() != pairs + channels) return cudaErrorInvalidValue;
    const float* bias = x[1].floats() + pairs;
    return depthwise({form, x->pixels(), y.pixels(), channels, x->data, x[1].data, bias, *outputs}, stream);
  }
};

// Its inputs are the rows, and the weights with the bias. It gives its result in half, in float32, or in both.
struct LayerNormOp : OnChannels<LayerNormOp> {
  float epsilon;

  static constexpr const char* kName = "Torch2trtLayerNorm";
  static constexpr Field kFields[] = {CHANNELS_FIELDS, {"epsilon", 0, FLT_MAX, PluginFieldType::kFLOAT32}};

  bool set_shape(DimsExprs&, const DimsExprs*, IExprBuilder&) const { return true; }

  cudaError_t run(Operand* x, const Operand&, void* const* outputs, cudaStream_t stream) const {
    int32_t channels = x->channels();
    if (channels % 8 || inputs != 2 || x[1].size() != 2 * channels || floats < 2) return cudaErrorInvalidValue;
    void *half_y = gives_half ? outputs[0] : nullptr, *float_y = gives_float ? outputs[gives_half] : nullptr;
    const float *weights = x[1].floats(), *bias = weights + channels;
    return layer_norm({x->rows(), channels, epsilon, x->type, x->data, weights, bias, half_y, float_y}, stream);
  }
};

// Its inputs have the queries, the keys and the values among their channels, and a batch as their first axis. A
// fourth is a bias, whose axes are the batch, the heads, the queries and the keys. Each may be broadcast.
struct AttentionOp : OnChannels<AttentionOp> {
  int32_t heads, depth, value_depth, query_channel, key_channel, value_channel;
  float scale;
  int32_t zeroes_empty_rows;

  static constexpr const char* kName = "Torch2trtAttention";
  static constexpr Field kFields[] = {CHANNELS_FIELDS,
                                      {"heads", 1, INT16_MAX},
                                      {"depth", 8, kMostDepth},
                                      {"value_depth", 8, kMostDepth},
                                      {"query_channel", 0, INT32_MAX},
                                      {"key_channel", 0, INT32_MAX},
                                      {"value_channel", 0, INT32_MAX},
                                      {"scale", -FLT_MAX, FLT_MAX, PluginFieldType::kFLOAT32},
                                      {"zeroes_empty_rows", 0, 1}};

  bool set_shape(DimsExprs& shape, const DimsExprs*, IExprBuilder& builder) const {
    shape.d[shape.nbDims - 1] = builder.constant(heads * value_depth);
    return shape.nbDims > 1;
  }

  cudaError_t run(Operand* x, const Operand& y, void* const* outputs, cudaStream_t stream) const {
    if (inputs < 3) return cudaErrorInvalidValue;
    int32_t batch = x->shape.d[0];
    Attention a{batch, heads, x->rows() / batch, x[1].rows() / batch};
    a.scale = scale, a.zeroes_empty_rows = zeroes_empty_rows, a.y = *outputs;
    bool fits = x[0].find(query_channel, heads * depth, a.query) && x[1].find(key_channel, heads * depth, a.key) &&
                x[2].find(value_channel, heads * value_depth, a.value) && (depth | value_depth) % 8 == 0;
    fits &= x[1].shape.d[0] == batch && x[2].rows() == x[1].rows() && floats == 8 * (inputs > 3) && gives_half;
    if (inputs > 3) {
      const Dims& bias = x[3].shape;
      if (bias.nbDims != 4) return cudaErrorInvalidValue;
      const int32_t lengths[] = {batch, heads, a.queries, a.keys};
      for (int axis = 0; axis < 4; ++axis) {
        fits &= bias.d[axis] == 1 || bias.d[axis] == lengths[axis];
        a.bias_strides[axis] = bias.d[axis] == 1 ? 0 : volume(bias, axis + 1, 4);
      }
      a.bias = x[3].floats();
    }
    return fits ? attention(a, stream) : cudaErrorInvalidValue;
  }
};

PluginRegistrar<Creator<ProductOp>> product_registrar;
PluginRegistrar<Creator<DepthwiseOp>> depthwise_registrar;
PluginRegistrar<Creator<LayerNormOp>> layer_norm_registrar;
PluginRegistrar<Creator<AttentionOp>> attention_registrar;

}  // namespace

extern "C" __attribute__((visibility("default"))) int32_t torch2trt_multiplies_on_hopper() {
  return multiplies_on_hopper();
}

}  // namespace torch2trt
