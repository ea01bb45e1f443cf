// A network's layers in half precision, with sums in float32. They need Ampere or newer, and fail on other GPUs.
//
// A tensor is dense, with its channels last and a multiple of 8 of them. It has under 2**31 values and starts at a
// multiple of 16 bytes. Each function only launches a kernel, and does nothing where its result is empty.
#pragma once

#include "kernels.h"

namespace torch2trt {

enum class Activation : int32_t {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kSigmoid,
  kSilu,
  kHardsigmoid,
  kHardswish,
  kGelu,
  kTanhGelu
};

struct Window {
  int32_t length, stride, padding, dilation;
};

// What a convolution does, whatever its tensors.
struct Convolving {
  Window vertical, horizontal;
  Activation activation;
  float slope;  // of a leaky ReLU
  float gain;   // a sigmoid, or the curve in a SiLU, hardswish or GELU, sees the value times this
};

// Some neighbouring channels of each pixel or token.
struct Channels {
  const void* data;      // at the first of them
  int32_t count, pitch;  // the pitch is all that a pixel has
};

struct Pixels {
  int32_t batch, height, width;
};

constexpr int kMostSources = 8, kLongestWindow = 16;

// A convolution of joined sources. A linear layer is one with a window of one pixel.
struct Product {
  Convolving form;
  Pixels in, out;
  Channels sources[kMostSources];  // the first few have `channels` between them
  int32_t channels, columns;
  int32_t is_planar;  // a first layer's one source is NCHW, with any number of channels
  Scalar source_type, shortcut_type, result_type;
  int32_t adds_last;          // the shortcut comes after the activation
  int32_t enlargement;        // above 1, the columns are a square of this many pixels a side, as if transposed
  int32_t has_ready_weights;  // no kernel that may still be running writes them
  const void* weights;        // [columns, window, channels]. If planar, [columns, channels * window, zeros to fill 8]
  const float* bias;
  Channels shortcut;  // may have no data
  void* y;
};

// Its window is 3, 5 or 7 wide, with a horizontal stride of 1, or else of 2 and no dilation.
struct Depthwise {
  Convolving form;
  Pixels in, out;
  int32_t channels;
  const void *x, *weights;  // the latter are [window, channels]
  const float* bias;
  void* y;
};

struct LayerNorm {
  int32_t rows, channels;
  float epsilon;
  Scalar type;
  const void* x;
  const float *weights, *bias;
  void *half_y, *float_y;  // either may be null
};

constexpr int kMostDepth = 128;

// Each token has its heads side by side. A head's depth is a multiple of 8.
struct Attention {
  int32_t batch, heads, queries, keys;
  Channels query, key, value;
  const float* bias;        // or null
  int32_t bias_strides[4];  // along the batch, the heads, the queries and the keys
  float scale;
  int32_t zeroes_empty_rows;  // otherwise a query with nothing to attend to gives NaN
  void* y;
};

extern "C" {

// With a `tile` of -1 it takes the one that should be fastest. Past the last tile it fails.
cudaError_t product(const Product&, int32_t tile, cudaStream_t);
bool multiplies_on_hopper();  // whether `product` has Hopper's own instructions on the current GPU
cudaError_t depthwise(const Depthwise&, cudaStream_t);
cudaError_t layer_norm(const LayerNorm&, cudaStream_t);
cudaError_t attention(const Attention&, cudaStream_t);

}  // extern "C"
}  // namespace torch2trt
