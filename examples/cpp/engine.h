// A TensorRT engine that takes and gives tensors in host memory, or throws.
#pragma once

#include <NvInferRuntime.h>

#include <memory>

#include "tensor.h"

// The library registers its plugins as it loads. Call this before making an Engine that uses them.
void load_plugins(const std::filesystem::path& library);

class Engine {
 public:
  explicit Engine(const std::filesystem::path& file);

  // With the engine's own dtypes, -1 for each dynamic axis, and no bytes.
  Tensors inputs() const;
  Tensors run(const Tensors& inputs);

 private:
  std::vector<const char*> names(nvinfer1::TensorIOMode mode) const;
  void set_shape(const char* name, const Tensor& input);

  // Each must outlive the next.
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
};
