#include "engine.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <iostream>
#include <stdexcept>

using nvinfer1::Dims;
using nvinfer1::TensorIOMode;

namespace {

class Logger : public nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << "[TensorRT] " << message << '\n';
  }
} logger;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

using Buffer = std::unique_ptr<void, decltype(&cudaFree)>;
using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

Buffer allocate(size_t size) {
  void* address = nullptr;
  check(cudaMalloc(&address, std::max<size_t>(size, 1)));  // TensorRT wants an address even for an empty tensor
  return {address, cudaFree};
}

Stream create_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  return {stream, cudaStreamDestroy};
}

Shape to_shape(const Dims& dims) { return Shape(dims.d, dims.d + std::max(dims.nbDims, 0)); }

}  // namespace

void load_plugins(const std::filesystem::path& library) {
  // It is never closed, since TensorRT's registry points into it.
  if (!dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW)) {
    throw std::runtime_error(std::string("cannot load the plugin library: ") + dlerror());
  }
}

Engine::Engine(const std::filesystem::path& file) {
  const std::vector<char> plan = read_file(file);
  check(cudaFree(nullptr));  // without a GPU or a driver, CUDA's message is the clearer one
  runtime_.reset(nvinfer1::createInferRuntime(logger));
  if (!runtime_) throw std::runtime_error("TensorRT cannot start");
  engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
  if (!engine_) {
    throw std::runtime_error("TensorRT cannot load " + file.string() +
                             ". It needs the TensorRT version and the kind of GPU that its manifest names");
  }
  for (int index = 0; index < engine_->getNbIOTensors(); ++index) {
    const char* name = engine_->getIOTensorName(index);
    if (engine_->getTensorLocation(name) != nvinfer1::TensorLocation::kDEVICE ||
        engine_->getTensorFormat(name) != nvinfer1::TensorFormat::kLINEAR) {
      throw std::runtime_error(name + std::string(" is not a row-major tensor on the GPU, which is not supported"));
    }
  }
  context_.reset(engine_->createExecutionContext());
  if (!context_) throw std::runtime_error("TensorRT cannot set up the engine");
  // From TensorRT 8.6 the engine keeps details of its layers for profiling, which would slow each launch.
  if (engine_->getProfilingVerbosity() == nvinfer1::ProfilingVerbosity::kDETAILED) {
    context_->setNvtxVerbosity(nvinfer1::ProfilingVerbosity::kLAYER_NAMES_ONLY);
  }
}

Tensors Engine::inputs() const {
  Tensors inputs;
  for (const char* name : names(TensorIOMode::kINPUT)) {
    inputs[name] = {engine_->getTensorDataType(name), to_shape(engine_->getTensorShape(name)), {}};
  }
  return inputs;
}

Tensors Engine::run(const Tensors& inputs) {
  const Stream stream = create_stream();
  std::map<std::string, Buffer> buffers;
  const auto bind = [&](const char* name, const Tensor& tensor) {
    void* address = buffers.emplace(name, allocate(tensor.bytes.size())).first->second.get();
    if (!context_->setTensorAddress(name, address)) throw std::runtime_error("cannot bind " + std::string(name));
    return address;
  };

  for (const char* name : names(TensorIOMode::kINPUT)) {
    const Tensor& input = inputs.at(name);
    set_shape(name, input);
    if (input.bytes.size() != input.bytes_needed()) {
      throw std::runtime_error(name + (" is " + input.text()) + ", which is " + std::to_string(input.bytes_needed()) +
                               " bytes, but was given " + std::to_string(input.bytes.size()));
    }
    check(cudaMemcpyAsync(bind(name, input), input.bytes.data(), input.bytes.size(), cudaMemcpyHostToDevice,
                          stream.get()));
  }

  // The outputs' shapes are known once every input's is. Their dtypes must come from the engine, not from the model:
  // an argmax is int32 on TensorRT 8, and int64 from 10.
  Tensors outputs;
  for (const char* name : names(TensorIOMode::kOUTPUT)) {
    const Dims dims = context_->getTensorShape(name);
    Tensor& output = outputs[name] = {engine_->getTensorDataType(name), to_shape(dims), {}};
    if (dims.nbDims < 0 || std::count(output.shape.begin(), output.shape.end(), -1)) {
      throw std::runtime_error("TensorRT cannot work out the shape of " + std::string(name) + " from the inputs'");
    }
    output.bytes.resize(output.bytes_needed());
    bind(name, output);
  }

  if (!context_->enqueueV3(stream.get())) throw std::runtime_error("TensorRT cannot run the engine");
  for (auto& [name, output] : outputs) {
    check(cudaMemcpyAsync(output.bytes.data(), buffers.at(name).get(), output.bytes.size(), cudaMemcpyDeviceToHost,
                          stream.get()));
  }
  check(cudaStreamSynchronize(stream.get()));
  return outputs;
}

std::vector<const char*> Engine::names(TensorIOMode mode) const {
  std::vector<const char*> names;
  for (int index = 0; index < engine_->getNbIOTensors(); ++index) {
    const char* name = engine_->getIOTensorName(index);
    if (engine_->getTensorIOMode(name) == mode) names.push_back(name);
  }
  return names;
}

void Engine::set_shape(const char* name, const Tensor& input) {
  Dims dims = engine_->getTensorShape(name);
  if (input.shape.size() == static_cast<size_t>(dims.nbDims)) {
    std::copy(input.shape.begin(), input.shape.end(), dims.d);
    if (context_->setInputShape(name, dims)) return;
  }
  const Tensor declared = inputs().at(name);
  if (!std::count(declared.shape.begin(), declared.shape.end(), -1)) {
    throw std::runtime_error(name + (" is " + input.text()) + ", but the engine takes " + declared.text());
  }
  const auto bound = [&](nvinfer1::OptProfileSelector which) {
    return Tensor{input.dtype, to_shape(engine_->getProfileShape(name, 0, which)), {}}.text();
  };
  throw std::runtime_error(name + (" is " + input.text()) + ", but the engine takes from " +
                           bound(nvinfer1::OptProfileSelector::kMIN) + " to " +
                           bound(nvinfer1::OptProfileSelector::kMAX));
}
