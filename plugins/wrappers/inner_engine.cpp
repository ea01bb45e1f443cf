// A plugin that runs another engine. TensorRT 8 cannot hold part of a half-precision network to float32, so that part
// is built by itself. Later versions are strongly typed, and do without this.
//
// The inner engine has fixed shapes. Its tensors are named by their place among the plugin's, inputs first.
#include <NvInferRuntime.h>

#if NV_TENSORRT_MAJOR == 8
#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace torch2trt {
namespace {

using namespace nvinfer1;

constexpr const char *kName = "Torch2trtInnerEngine", *kVersion = "1", *kPlanField = "plan";

// What a plugin's clones share.
struct Loaded {
  std::string plan;
  std::unique_ptr<IRuntime> runtime;
  std::unique_ptr<ICudaEngine> engine;
  std::vector<int32_t> bindings;  // of each place
  int32_t inputs = 0;

  bool load(const void* data, size_t size) {
    plan.assign(static_cast<const char*>(data), size);
    if (getLogger()) runtime.reset(createInferRuntime(*getLogger()));
    if (runtime) engine.reset(runtime->deserializeCudaEngine(data, size));
    if (!engine) return false;
    for (int32_t place = 0; place < engine->getNbBindings(); ++place) {
      bindings.push_back(engine->getBindingIndex(std::to_string(place).c_str()));
      if (bindings.back() < 0) return false;
      inputs += engine->bindingIsInput(bindings.back());
    }
    return true;
  }

  DataType type(int32_t place) const { return engine->getBindingDataType(bindings[place]); }
  Dims shape(int32_t place) const { return engine->getBindingDimensions(bindings[place]); }
};

class InnerEngine final : public IPluginV2DynamicExt {
 public:
  InnerEngine(std::shared_ptr<Loaded> loaded, const char* space) : loaded_(std::move(loaded)), namespace_(space) {}

  const char* getPluginType() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  void setPluginNamespace(const char* name) noexcept override { namespace_ = name ? name : ""; }
  int32_t initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }
  IPluginV2DynamicExt* clone() const noexcept override { return new InnerEngine(loaded_, namespace_.c_str()); }
  size_t getSerializationSize() const noexcept override { return loaded_->plan.size(); }
  void serialize(void* to) const noexcept override { std::memcpy(to, loaded_->plan.data(), loaded_->plan.size()); }
  int32_t getNbOutputs() const noexcept override { return loaded_->bindings.size() - loaded_->inputs; }

  DataType getOutputDataType(int32_t output, const DataType*, int32_t) const noexcept override {
    return loaded_->type(loaded_->inputs + output);
  }

  DimsExprs getOutputDimensions(int32_t output, const DimsExprs*, int32_t count,
                                IExprBuilder& builder) noexcept override {
    Dims lengths = loaded_->shape(loaded_->inputs + output);
    DimsExprs shape{};
    shape.nbDims = count == loaded_->inputs ? lengths.nbDims : -1;
    for (int axis = 0; axis < shape.nbDims; ++axis) shape.d[axis] = builder.constant(lengths.d[axis]);
    return shape;
  }

  bool supportsFormatCombination(int32_t at, const PluginTensorDesc* all, int32_t, int32_t) noexcept override {
    return all[at].format == TensorFormat::kLINEAR && all[at].type == loaded_->type(at);
  }

  void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                       int32_t) noexcept override {}

  size_t getWorkspaceSize(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) const noexcept override {
    return 0;
  }

  // Each outer context has its own clone, and so its own inner context. Most clones never run.
  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* inputs, void* const* outputs,
                  void*, cudaStream_t stream) noexcept override {
    if (!context_) context_.reset(loaded_->engine->createExecutionContext());
    std::vector<void*> addresses(loaded_->bindings.size());
    for (int32_t place = 0, count = loaded_->inputs; place < int32_t(addresses.size()); ++place) {
      addresses[loaded_->bindings[place]] = place < count ? const_cast<void*>(inputs[place]) : outputs[place - count];
      if (place < count && !are_equal(in[place].dims, loaded_->shape(place))) return cudaErrorInvalidValue;
    }
    return context_ && context_->enqueueV2(addresses.data(), stream, nullptr) ? cudaSuccess : cudaErrorUnknown;
  }

 private:
  static bool are_equal(const Dims& a, const Dims& b) { return std::equal(a.d, a.d + a.nbDims, b.d, b.d + b.nbDims); }

  std::shared_ptr<Loaded> loaded_;
  std::unique_ptr<IExecutionContext> context_;
  std::string namespace_;
};

class Creator final : public IPluginCreator {
 public:
  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  void setPluginNamespace(const char* name) noexcept override { namespace_ = name ? name : ""; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

  IPluginV2* createPlugin(const char* name, const PluginFieldCollection* given) noexcept override {
    if (!given || given->nbFields != 1 || given->fields->type != field_.type) return nullptr;
    return deserializePlugin(name, given->fields->data, given->fields->length);
  }

  IPluginV2* deserializePlugin(const char*, const void* data, size_t size) noexcept override {
    auto loaded = std::make_shared<Loaded>();
    return data && loaded->load(data, size) ? new InnerEngine(loaded, namespace_.c_str()) : nullptr;
  }

 private:
  PluginField field_{kPlanField, nullptr, PluginFieldType::kINT8, 0};
  PluginFieldCollection collection_{1, &field_};
  std::string namespace_;
};

PluginRegistrar<Creator> registrar;

}  // namespace
}  // namespace torch2trt
#endif
