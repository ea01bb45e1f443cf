// Bands of half scores whose blends are compared in float32.
#include "resize_argmax.cuh"

namespace torch2trt {

BandLauncher<__half>* const launch_half_bands = launch_bands<__half, FloatLeaders<false>>;

}  // namespace torch2trt
