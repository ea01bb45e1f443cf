// The labels of resized scores, without the resized scores.
#include "resize_argmax.cuh"

namespace torch2trt {
namespace {

constexpr int kPixelThreads = 256;

template <typename T, typename Sampler>
__global__ void __launch_bounds__(kPixelThreads) label_pixels(const T* scores, Indices labels, int classes,
                                                              unsigned blocks_per_image, Geometry g, Contest contest) {
  unsigned image = blockIdx.x / blocks_per_image,
           pixel = (blockIdx.x - image * blocks_per_image) * kPixelThreads + threadIdx.x;
  if (pixel >= g.target_pixels()) return;
  store(labels, image * g.target_pixels() + pixel,
        label_at<T, Sampler>(scores + g.source_pixels() * classes * image, classes, g, contest, g.pixel(pixel)));
}

template <typename T>
cudaError_t launch(BandLauncher<T>* by_bands, const void* data, int64_t batch, int classes, const Geometry& g,
                   const Contest& contest, Indices labels, cudaStream_t stream) {
  auto scores = static_cast<const T*>(data);
  int64_t blocks_per_image = ceil_div(g.target_pixels(), kPixelThreads);
  bool is_launched =
      by_bands(scores, batch, classes, g, contest, labels, stream) || with_bit_exact_sampler(g, [&](auto sampler) {
        label_pixels<T, typename decltype(sampler)::type><<<batch * blocks_per_image, kPixelThreads, 0, stream>>>(
            scores, labels, classes, blocks_per_image, g, contest);
      });
  return is_launched ? cudaGetLastError() : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t resize_argmax(Scalar scalar, const void* scores, int64_t batch, int32_t classes, const Resize& resize,
                          const Contest& contest, Indices labels, cudaStream_t stream) {
  Geometry g(resize);
  if (batch * g.target_pixels() == 0) return cudaSuccess;
  bool is_half = scalar == Scalar::kHalf;
  if (!g.is_addressable() || classes < 1 || (contest.rounds_scores && !is_half)) return cudaErrorInvalidValue;
  auto half_bands = contest.rounds_scores ? launch_rounded_bands : launch_half_bands;
  auto float_bands = launch_bands<float, FloatLeaders<false>>;
  return is_half ? launch<__half>(half_bands, scores, batch, classes, g, contest, labels, stream)
                 : launch<float>(float_bands, scores, batch, classes, g, contest, labels, stream);
}

}  // namespace torch2trt
