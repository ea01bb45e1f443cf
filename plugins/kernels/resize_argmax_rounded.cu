// Bands of half scores whose blends are rounded to half, as a half model's are.
#include "resize_argmax.cuh"

namespace torch2trt {

BandLauncher<__half>* const launch_rounded_bands = launch_bands<__half, HalfLeaders>;

}  // namespace torch2trt
