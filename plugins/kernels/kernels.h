// Resizing, selection and NMS with eager PyTorch's results, in plain CUDA.
//
// Tensors are dense and on the device. Each function only launches kernels, so it can be captured in a graph, and
// does nothing where its result is empty.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace torch2trt {

enum class Scalar : int32_t { kFloat, kHalf };
enum class Filter : int32_t { kNearest, kNearestExact, kLinear, kCubic, kArea, kAntialiasedLinear, kAntialiasedCubic };
enum class Softmax : int32_t { kNone, kPlain, kLog };
enum class Labels : int32_t { kNone, kIntegers, kFloats };

// The arrays have depth, height and width. Only their last `rank` entries are read.
struct Resize {
  Filter filter;
  int32_t aligns_corners;
  int32_t rank;
  int32_t source[3];
  int32_t target[3];
  float step[3];  // source pixels for each target pixel, or 0 to take that from the lengths
};

// How resized scores become a label. Eager rounds each tensor that it stores in half, which makes ties.
struct Contest {
  int32_t largest;
  int32_t rounds_scores;
  Softmax softmax;  // only with `largest`
  int32_t rounds_softmax;
};

// How boxes suppress each other.
struct Suppression {
  float threshold;
  int32_t rounds;  // whether eager's boxes are half
  Labels labels;
  int32_t most_shifted;  // up to this many boxes, batched_nms shifts the classes apart. Beyond, it takes each alone
};

// Where indices are written.
struct Indices {
  void* data;
  bool are_int64;
};

extern "C" {  // so that tests can call them through ctypes

// [planes, source] to [planes, target].
cudaError_t resize(Scalar, const void* x, int64_t planes, const Resize&, void* y, cudaStream_t);

// [batch, classes, source] to [batch, target]. The resized scores are never stored.
cudaError_t resize_argmax(Scalar, const void* scores, int64_t batch, int32_t classes, const Resize&, const Contest&,
                          Indices labels, cudaStream_t);

constexpr size_t kArgmaxWorkspace = 128 << 10;

// [outer, length, inner] to [outer, inner]: the first NaN, or else the first best score.
cudaError_t argmax(Scalar, const void* scores, int64_t outer, int32_t length, int64_t inner, bool largest,
                   Indices, void* workspace, cudaStream_t);

// In bytes. It is enough for smaller arguments too.
size_t topk_workspace(int64_t rows, int32_t length, int32_t k);

// [rows, length] to [rows, k]: the start of a stable sort in which NaN is above infinity.
cudaError_t topk(Scalar, const void* scores, int64_t rows, int32_t length, int32_t k, bool largest, void* values,
                 int32_t* indices, void* workspace, cudaStream_t);

// In bytes. It is enough for fewer rows too.
size_t nms_workspace(int32_t rows);

// Boxes [rows, 4], scores [rows] and labels [rows] to the indices [rows] of the survivors, best first and then zeros,
// and their number [1]. Only the first `*count` rows are read, or all if that is null. Integer labels are int32.
cudaError_t nms(Scalar, const void* boxes, const void* scores, const void* labels, const int32_t* count, int32_t rows,
                const Suppression&, int32_t* indices, int32_t* survivors, void* workspace, cudaStream_t);

}  // extern "C"
}  // namespace torch2trt
