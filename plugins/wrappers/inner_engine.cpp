// A plugin that runs another engine. TensorRT 8 cannot hold part of a half-precision network to float32, so that part
// is built by itself. Later versions are strongly typed, and do without this.
//
// The plugin's inputs are its operands, and then an empty tensor of the shape [0, n] for each further dynamic length.
// The inner engine calls them "input 0" and so on, and may lack any. It takes a length as a tensor of the shape [n],
// whose values it never reads.
#include <NvInferRuntime.h>

#if NV_TENSORRT_MAJOR == 8
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace torch2trt {
namespace {

using namespace nvinfer1;

constexpr const char *kName = "Torch2trtInnerEngine", *kVersion = "1", *kPlanField = "plan";
constexpr size_t kAlignment = 512;  // of a context's memory

// The plugin's data is a header, a shape for each output, and the engine. `Layout` in inner_engine.py writes them.
struct Header {
  int32_t operands, lengths, outputs;
  int32_t shares_memory;  // the engine's scratch memory is the plugin's workspace

  int32_t inputs() const { return operands + lengths; }
};

struct Shape {
  int32_t rank;
  struct {
    int32_t input, axis;  // with no input, the length itself
  } of[8];
};

// What a plugin's clones share.
struct Loaded {
  std::string data;
  Header header;
  std::vector<Shape> shapes;
  std::unique_ptr<IRuntime> runtime;
  std::unique_ptr<ICudaEngine> engine;
  std::vector<int32_t> bindings;  // of each of the plugin's tensors, inputs first, or -1
  bool is_dynamic = false;
  std::atomic<bool> is_taken{false};  // its one profile, by a context

  bool load(const void* given, size_t size) {
    data.assign(static_cast<const char*>(given), size);
    if (size < sizeof header) return false;
    std::memcpy(&header, given, sizeof header);
    size_t start = sizeof header + sizeof(Shape) * size_t(header.outputs);
    if (header.operands < 0 || header.lengths < 0 || header.outputs < 1 || size <= start) return false;
    shapes.resize(header.outputs);
    std::memcpy(shapes.data(), data.data() + sizeof header, start - sizeof header);
    if (getLogger()) runtime.reset(createInferRuntime(*getLogger()));
    if (runtime) engine.reset(runtime->deserializeCudaEngine(data.data() + start, size - start));
    if (!engine) return false;

    bindings.assign(header.inputs() + header.outputs, -1);
    for (int32_t binding = 0; binding < engine->getNbBindings(); ++binding) {
      bool is_input = engine->bindingIsInput(binding);
      const char* number = std::strchr(engine->getBindingName(binding), ' ');
      size_t place = number ? std::atoi(number) + (is_input ? 0 : header.inputs()) : bindings.size();
      if (place >= bindings.size()) return false;
      bindings[place] = binding;
      is_dynamic |= is_input && has_dynamic_axes(binding);
    }
    return std::count(bindings.begin() + header.inputs(), bindings.end(), -1) == 0;
  }

  bool has_dynamic_axes(int32_t binding) const {
    Dims dims = engine->getBindingDimensions(binding);
    return std::count(dims.d, dims.d + dims.nbDims, -1) > 0;
  }

  DataType type(int32_t place) const { return engine->getBindingDataType(bindings[place]); }
};

bool are_equal(const Dims& a, const Dims& b) {
  return a.nbDims == b.nbDims && std::equal(a.d, a.d + std::max(a.nbDims, 0), b.d);
}

// A context of the inner engine.
class Runner {
 public:
  // TensorRT 8 gives a profile to one context at a time, so a further one gets a copy of the engine.
  explicit Runner(std::shared_ptr<Loaded> loaded) : loaded_(std::move(loaded)) {
    if (loaded_->is_dynamic && loaded_->is_taken.exchange(true)) {
      auto copy = std::make_shared<Loaded>();
      bool is_loaded = copy->load(loaded_->data.data(), loaded_->data.size());
      loaded_ = copy;
      if (!is_loaded) return;
    }
    ICudaEngine& engine = *loaded_->engine;
    context_.reset(loaded_->header.shares_memory ? engine.createExecutionContextWithoutDeviceMemory()
                                                 : engine.createExecutionContext());
  }

  ~Runner() {
    context_.reset();
    loaded_->is_taken = false;
  }

  // With the shapes and the workspace of the call before, this only enqueues, so a CUDA graph can capture it.
  bool run(const PluginTensorDesc* in, const PluginTensorDesc* out, const void* const* inputs, void* const* outputs,
           void* workspace, cudaStream_t stream) {
    if (!context_) return false;
    const Header& header = loaded_->header;
    if (header.shares_memory && workspace != workspace_) {
      uintptr_t address = reinterpret_cast<uintptr_t>(workspace_ = workspace);
      context_->setDeviceMemory(reinterpret_cast<void*>((address + kAlignment - 1) / kAlignment * kAlignment));
    }
    // An empty tensor may have no address.
    void* const* filled = std::find_if(outputs, outputs + header.outputs, [](void* address) { return address; });
    if (filled == outputs + header.outputs) return true;
    std::vector<void*> addresses(loaded_->engine->getNbBindings(), *filled);

    for (int32_t place = 0; place < header.inputs(); ++place) {
      int32_t binding = loaded_->bindings[place];
      if (binding < 0) continue;
      Dims dims = in[place].dims;
      if (place >= header.operands) {
        dims.nbDims = 1, dims.d[0] = dims.d[1];
      } else if (inputs[place]) {
        addresses[binding] = const_cast<void*>(inputs[place]);
      }
      if (!set_shape(binding, dims)) return false;
    }
    for (int32_t output = 0; output < header.outputs; ++output) {
      int32_t binding = loaded_->bindings[header.inputs() + output];
      if (outputs[output]) addresses[binding] = outputs[output];
      if (!are_equal(context_->getBindingDimensions(binding), out[output].dims)) return false;
    }
    return context_->enqueueV2(addresses.data(), stream, nullptr);
  }

 private:
  bool set_shape(int32_t binding, const Dims& dims) {
    if (!loaded_->has_dynamic_axes(binding)) return are_equal(loaded_->engine->getBindingDimensions(binding), dims);
    shapes_.resize(loaded_->engine->getNbBindings(), Dims{});
    if (!are_equal(shapes_[binding], dims) && !context_->setBindingDimensions(binding, dims)) return false;
    shapes_[binding] = dims;
    return true;
  }

  std::shared_ptr<Loaded> loaded_;
  std::unique_ptr<IExecutionContext> context_;
  std::vector<Dims> shapes_;  // of the bindings, as last set
  void* workspace_ = nullptr;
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
  size_t getSerializationSize() const noexcept override { return loaded_->data.size(); }
  void serialize(void* to) const noexcept override { std::memcpy(to, loaded_->data.data(), loaded_->data.size()); }
  int32_t getNbOutputs() const noexcept override { return loaded_->header.outputs; }

  DataType getOutputDataType(int32_t output, const DataType*, int32_t) const noexcept override {
    return loaded_->type(loaded_->header.inputs() + output);
  }

  DimsExprs getOutputDimensions(int32_t output, const DimsExprs* in, int32_t count,
                                IExprBuilder& builder) noexcept override {
    const Shape& lengths = loaded_->shapes[output];
    DimsExprs shape{};
    shape.nbDims = count == loaded_->header.inputs() ? lengths.rank : -1;
    for (int place = 0; place < shape.nbDims; ++place) {
      auto [input, axis] = lengths.of[place];
      shape.d[place] = input < 0 ? builder.constant(axis) : in[input].d[axis];
    }
    return shape;
  }

  // A length comes as float32. An operand that the engine lacks may be either.
  bool supportsFormatCombination(int32_t at, const PluginTensorDesc* all, int32_t, int32_t) noexcept override {
    if (all[at].format != TensorFormat::kLINEAR) return false;
    if (loaded_->bindings[at] >= 0) return all[at].type == loaded_->type(at);
    return all[at].type == DataType::kFLOAT || (at < loaded_->header.operands && all[at].type == DataType::kINT32);
  }

  void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                       int32_t) noexcept override {}

  size_t getWorkspaceSize(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) const noexcept override {
    return loaded_->header.shares_memory ? loaded_->engine->getDeviceMemorySize() + kAlignment : 0;
  }

  // Each outer context has its own clone, and so its own inner context. Most clones never run.
  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    if (!runner_) runner_ = std::make_unique<Runner>(loaded_);
    return runner_->run(in, out, inputs, outputs, workspace, stream) ? cudaSuccess : cudaErrorUnknown;
  }

 private:
  std::shared_ptr<Loaded> loaded_;
  std::unique_ptr<Runner> runner_;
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
