// Makes a TensorRT plugin and its creator out of an op. IPluginV2DynamicExt is the one interface in 8.5 to 11.
//
// An op is a struct of 32-bit settings, with a `kName`, its `kFields` and the methods that `Plugin` calls.
#pragma once

#include <NvInferRuntime.h>

#include <cstring>
#include <iterator>
#include <new>
#include <string>

namespace torch2trt {

using namespace nvinfer1;

constexpr const char* kVersion = "1";
constexpr uint32_t kMagic = 0x31543254;  // "T2T1", which the settings follow

using Inputs = const void* const*;

// Names a setting. Settings lie in the op in the order of its fields.
struct Field {
  const char* name;
  double least, most;
  PluginFieldType type = PluginFieldType::kINT32;
};

// One type and format for each tensor, so that a weakly typed builder cannot choose another precision.
struct Port {
  DataType type;
  TensorFormat format = TensorFormat::kLINEAR;
};

struct Call {
  const PluginTensorDesc *in, *out;
  Inputs x;
  void* const* y;
  void* workspace;
  cudaStream_t stream;
};

inline int64_t volume(const Dims& dims, int first, int end) {
  int64_t product = 1;
  for (int axis = first; axis < end; ++axis) product *= dims.d[axis];
  return product;
}

template <typename Op>
bool is_valid(const Op& op) {
  static_assert(sizeof(Op) == 4 * std::size(Op::kFields));
  auto setting = reinterpret_cast<const char*>(&op);
  for (const Field& field : Op::kFields) {
    int32_t whole;
    float real;
    std::memcpy(&whole, setting, 4), std::memcpy(&real, setting, 4), setting += 4;
    double value = field.type == PluginFieldType::kINT32 ? double(whole) : double(real);
    if (!(field.least <= value && value <= field.most)) return false;
  }
  return true;
}

template <typename Op>
class Plugin final : public IPluginV2DynamicExt {
 public:
  explicit Plugin(const Op& op) : op_(op) {}

  const char* getPluginType() const noexcept override { return Op::kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  void setPluginNamespace(const char* name) noexcept override { namespace_ = name ? name : ""; }
  int32_t initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }
  IPluginV2DynamicExt* clone() const noexcept override { return new (std::nothrow) Plugin(*this); }
  size_t getSerializationSize() const noexcept override { return sizeof kMagic + sizeof op_; }

  void serialize(void* buffer) const noexcept override {
    std::memcpy(buffer, &kMagic, sizeof kMagic);
    std::memcpy(static_cast<char*>(buffer) + sizeof kMagic, &op_, sizeof op_);
  }

  int32_t getNbOutputs() const noexcept override { return op_.outputs(); }

  DataType getOutputDataType(int32_t output, const DataType*, int32_t) const noexcept override {
    return op_.output(output).type;
  }

  DimsExprs getOutputDimensions(int32_t output, const DimsExprs* in, int32_t count,
                                IExprBuilder& builder) noexcept override {
    DimsExprs shape = in[0];
    if (!op_.find_shape(shape, output, in, count, builder)) shape.nbDims = -1;
    return shape;
  }

  bool supportsFormatCombination(int32_t at, const PluginTensorDesc* all, int32_t inputs, int32_t) noexcept override {
    Port port = at < inputs ? op_.input(at) : op_.output(at - inputs);
    return all[at].format == port.format && all[at].type == port.type;
  }

  void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                       int32_t) noexcept override {}

  size_t getWorkspaceSize(const PluginTensorDesc* in, int32_t, const PluginTensorDesc*,
                          int32_t) const noexcept override {
    return op_.workspace(in[0].dims);
  }

  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return op_.enqueue({in, out, inputs, outputs, workspace, stream});
  }

 private:
  Op op_;
  std::string namespace_;
};

template <typename Op>
class Creator final : public IPluginCreator {
 public:
  Creator() {
    for (int i = 0; i < kCount; ++i) fields_[i] = {Op::kFields[i].name, nullptr, Op::kFields[i].type, 1};
    collection_.nbFields = kCount, collection_.fields = fields_;
  }

  const char* getPluginName() const noexcept override { return Op::kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  void setPluginNamespace(const char* name) noexcept override { namespace_ = name ? name : ""; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

  // A setting that is left out is 0.
  IPluginV2* createPlugin(const char*, const PluginFieldCollection* given) noexcept override {
    Op op{};
    for (int n = 0; given && n < given->nbFields; ++n) {
      const PluginField& field = given->fields[n];
      if (!field.name || !field.data || field.length != 1) return nullptr;
      int i = 0;
      while (i < kCount && std::strcmp(fields_[i].name, field.name)) ++i;
      if (i == kCount || field.type != fields_[i].type) return nullptr;
      std::memcpy(reinterpret_cast<char*>(&op) + 4 * i, field.data, 4);
    }
    return make(op);
  }

  IPluginV2* deserializePlugin(const char*, const void* data, size_t size) noexcept override {
    Op op;
    if (!data || size != sizeof kMagic + sizeof op || std::memcmp(data, &kMagic, sizeof kMagic)) return nullptr;
    std::memcpy(&op, static_cast<const char*>(data) + sizeof kMagic, sizeof op);
    return make(op);
  }

 private:
  static IPluginV2* make(const Op& op) { return is_valid(op) ? new (std::nothrow) Plugin<Op>(op) : nullptr; }

  static constexpr int kCount = std::size(Op::kFields);
  PluginField fields_[kCount];
  PluginFieldCollection collection_;
  std::string namespace_;
};

}  // namespace torch2trt
