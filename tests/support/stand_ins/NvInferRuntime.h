// Plays back one recorded call in TensorRT's place. Its "engine" is the JSON that test_cpp_example.py records, and it
// gives the recorded outputs only for the recorded inputs.
#pragma once

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "cuda_runtime_api.h"

#define NV_TENSORRT_MAJOR 10

namespace nvinfer1 {

enum class DataType { kFLOAT, kHALF, kINT8, kINT32, kBOOL, kUINT8, kBF16 = 7, kINT64 };
enum class OptProfileSelector { kMIN, kMAX };
enum class TensorFormat { kLINEAR };
enum class TensorIOMode { kINPUT, kOUTPUT };
enum class TensorLocation { kDEVICE };

struct Dims {
  int32_t nbDims;
  int64_t d[8];
};

struct ILogger {
  enum class Severity { kWARNING };
  virtual void log(Severity, const char*) noexcept = 0;
};

inline Dims dims_of(const nlohmann::json& shape) {
  Dims dims{};
  for (const auto& length : shape) dims.d[dims.nbDims++] = length;
  return dims;
}

enum class ProfilingVerbosity { kLAYER_NAMES_ONLY, kDETAILED };

struct IExecutionContext {
  const nlohmann::json& tensors;
  std::map<std::string, void*> addresses;

  Dims getTensorShape(const char* name) const { return dims_of(tensors.at(name).at("called_with")); }
  bool setNvtxVerbosity(ProfilingVerbosity) const { return true; }
  bool setTensorAddress(const char* name, void* address) { return (addresses[name] = address); }
  bool setInputShape(const char* name, const Dims& dims) const {
    const Dims low = dims_of(tensors.at(name).at("min_shape")), high = dims_of(tensors.at(name).at("max_shape"));
    for (int axis = 0; axis < dims.nbDims; ++axis) {
      if (dims.d[axis] < low.d[axis] || dims.d[axis] > high.d[axis]) return false;
    }
    return true;
  }
  bool enqueueV3(cudaStream_t) const {
    for (const auto& [name, address] : addresses) {
      const auto bytes = tensors.at(name).at("bytes").get<std::vector<uint8_t>>();
      if (!tensors.at(name).contains("min_shape"))
        std::copy(bytes.begin(), bytes.end(), static_cast<uint8_t*>(address));
      if (!std::equal(bytes.begin(), bytes.end(), static_cast<uint8_t*>(address))) return false;
    }
    return addresses.size() == tensors.size();
  }
};

struct ICudaEngine {
  nlohmann::json tensors;

  int getNbIOTensors() const { return tensors.size(); }
  const char* getIOTensorName(int index) const { return std::next(tensors.begin(), index).key().c_str(); }
  DataType getTensorDataType(const char* name) const { return tensors.at(name).at("dtype"); }
  Dims getTensorShape(const char* name) const { return dims_of(tensors.at(name).at("shape")); }
  TensorFormat getTensorFormat(const char*) const { return TensorFormat::kLINEAR; }
  TensorLocation getTensorLocation(const char*) const { return TensorLocation::kDEVICE; }
  TensorIOMode getTensorIOMode(const char* name) const {
    return tensors.at(name).contains("min_shape") ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
  }
  Dims getProfileShape(const char* name, int, OptProfileSelector which) const {
    return dims_of(tensors.at(name).at(which == OptProfileSelector::kMIN ? "min_shape" : "max_shape"));
  }
  ProfilingVerbosity getProfilingVerbosity() const { return ProfilingVerbosity::kDETAILED; }
  IExecutionContext* createExecutionContext() const { return new IExecutionContext{tensors, {}}; }
};

struct IRuntime {
  ICudaEngine* deserializeCudaEngine(const char* plan, size_t size) const {
    const auto tensors = nlohmann::json::parse(plan, plan + size, nullptr, false);
    return tensors.is_discarded() ? nullptr : new ICudaEngine{tensors};
  }
};

inline IRuntime* createInferRuntime(ILogger&) { return new IRuntime; }

}  // namespace nvinfer1
