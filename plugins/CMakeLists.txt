# cmake -S plugins -B build [-DTensorRT_ROOT=<folder>] [-DCMAKE_CUDA_ARCHITECTURES=87] && cmake --build build
# For an H100 or H200, name the architecture 90a.
cmake_minimum_required(VERSION 3.16)
project(torch2trt_ops LANGUAGES CXX CUDA)

find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TensorRT_ROOT} ENV TENSORRT_ROOT PATH_SUFFIXES include)
find_library(TensorRT_LIBRARY NAMES nvinfer libnvinfer.so.11 libnvinfer.so.10 libnvinfer.so.8
             HINTS ${TensorRT_ROOT} ENV TENSORRT_ROOT PATH_SUFFIXES lib)
if(NOT TensorRT_INCLUDE_DIR OR NOT TensorRT_LIBRARY)
  message(FATAL_ERROR "TensorRT was not found. Set TensorRT_ROOT, or TensorRT_INCLUDE_DIR and TensorRT_LIBRARY.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

file(GLOB sources CONFIGURE_DEPENDS kernels/*.cu wrappers/*.cpp)
add_library(torch2trt_ops SHARED ${sources})
set_target_properties(torch2trt_ops PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
# JetPack 5 has CMake 3.16, which knows neither CUDA_STANDARD 17 nor CMAKE_CUDA_ARCHITECTURES.
if(CMAKE_VERSION VERSION_LESS 3.18)
  target_compile_options(torch2trt_ops PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++17 -arch=sm_72>)
else()
  set_target_properties(torch2trt_ops PROPERTIES CUDA_STANDARD 17)
endif()
target_compile_options(torch2trt_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-deprecated-declarations>)
target_include_directories(torch2trt_ops SYSTEM PRIVATE ${TensorRT_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(torch2trt_ops PRIVATE ${TensorRT_LIBRARY} ${CMAKE_DL_LIBS})
install(TARGETS torch2trt_ops LIBRARY DESTINATION lib)
