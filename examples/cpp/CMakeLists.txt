# cmake -S examples/cpp -B build/cpp [-DTensorRT_ROOT=<folder>] && cmake --build build/cpp
cmake_minimum_required(VERSION 3.16)
project(run_export LANGUAGES CXX)

# pip's TensorRT has no libnvinfer.so, only the names with a version.
find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TensorRT_ROOT} ENV TENSORRT_ROOT PATH_SUFFIXES include)
find_library(TensorRT_LIBRARY NAMES nvinfer libnvinfer.so.11 libnvinfer.so.10 libnvinfer.so.8 NAMES_PER_DIR
             HINTS ${TensorRT_ROOT} ENV TENSORRT_ROOT PATH_SUFFIXES lib)
if(NOT TensorRT_INCLUDE_DIR OR NOT TensorRT_LIBRARY)
  message(FATAL_ERROR "TensorRT was not found. Set TensorRT_ROOT, or TensorRT_INCLUDE_DIR and TensorRT_LIBRARY.")
endif()

# JetPack 5 has CMake 3.16, which has no FindCUDAToolkit.
find_program(CUDA_NVCC nvcc)
get_filename_component(nvcc_folder "${CUDA_NVCC}" DIRECTORY)
set(cuda_roots $ENV{CUDA_HOME} "${nvcc_folder}/.." /usr/local/cuda)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ${cuda_roots} PATH_SUFFIXES include)
find_library(CUDA_LIBRARY cudart HINTS ${cuda_roots} PATH_SUFFIXES lib64 lib)
if(NOT CUDA_INCLUDE_DIR OR NOT CUDA_LIBRARY)
  message(FATAL_ERROR "The CUDA runtime was not found. Set the environment variable CUDA_HOME.")
endif()

find_path(JSON_INCLUDE_DIR nlohmann/json.hpp)
if(NOT JSON_INCLUDE_DIR)
  message(FATAL_ERROR "nlohmann/json.hpp was not found. Install nlohmann-json3-dev, or set JSON_INCLUDE_DIR.")
endif()

add_executable(run_export engine.cpp main.cpp manifest.cpp tensor.cpp)
target_compile_features(run_export PRIVATE cxx_std_17)
target_compile_options(run_export PRIVATE -Wall -Wextra)
target_include_directories(run_export SYSTEM PRIVATE ${TensorRT_INCLUDE_DIR} ${CUDA_INCLUDE_DIR} ${JSON_INCLUDE_DIR})
target_link_libraries(run_export PRIVATE ${TensorRT_LIBRARY} ${CUDA_LIBRARY} ${CMAKE_DL_LIBS})
