#include "tensor.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <functional>
#include <numeric>
#include <stdexcept>

using nvinfer1::DataType;

namespace {

struct Element {
  const char* name;
  size_t size;
};

Element element_of(DataType dtype) {
  static const std::map<DataType, Element> elements = {
      {DataType::kFLOAT, {"float32", 4}}, {DataType::kHALF, {"float16", 2}},  {DataType::kINT32, {"int32", 4}},
      {DataType::kINT8, {"int8", 1}},     {DataType::kUINT8, {"uint8", 1}},   {DataType::kBOOL, {"bool", 1}},
#if NV_TENSORRT_MAJOR >= 10
      {DataType::kINT64, {"int64", 8}},   {DataType::kBF16, {"bfloat16", 2}},
#endif
  };
  const auto found = elements.find(dtype);
  if (found == elements.end()) {
    throw std::runtime_error("TensorRT's data type " + std::to_string(static_cast<int>(dtype)) + " is not supported");
  }
  return found->second;
}

size_t bytes_from_axis(const Tensor& tensor, size_t axis) {
  const size_t size = element_of(tensor.dtype).size;
  return std::accumulate(tensor.shape.begin() + axis, tensor.shape.end(), size, std::multiplies<size_t>());
}

template <typename T>
double read_as(const Tensor& tensor, size_t index) {
  if (index >= tensor.bytes.size() / sizeof(T)) {
    throw std::runtime_error(tensor.text() + " has no element " + std::to_string(index));
  }
  T value;
  std::memcpy(&value, tensor.bytes.data() + index * sizeof(T), sizeof(T));
  return static_cast<double>(value);
}

double from_half(int bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double finite = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

}  // namespace

size_t Tensor::bytes_needed() const { return bytes_from_axis(*this, 0); }

size_t Tensor::count() const { return bytes.size() / element_of(dtype).size; }

double Tensor::number(size_t index) const {
  if (dtype == DataType::kFLOAT) return read_as<float>(*this, index);
  if (dtype == DataType::kINT32) return read_as<int32_t>(*this, index);
  if (dtype == DataType::kUINT8) return read_as<uint8_t>(*this, index);
  if (dtype == DataType::kHALF) return from_half(static_cast<int>(read_as<uint16_t>(*this, index)));
#if NV_TENSORRT_MAJOR >= 10
  if (dtype == DataType::kINT64) return read_as<int64_t>(*this, index);
#endif
  throw std::runtime_error(text() + " holds no numbers that this program reads");
}

void Tensor::narrow(size_t axis, int64_t length) {
  if (axis >= shape.size() || length < 0 || length > shape[axis]) {
    throw std::runtime_error(text() + " has no " + std::to_string(length) + " places on axis " + std::to_string(axis));
  }
  const size_t stride = bytes_from_axis(*this, axis);
  shape[axis] = length;
  const size_t kept = bytes_from_axis(*this, axis);
  std::vector<char> narrowed;
  for (size_t start = 0; start < bytes.size(); start += stride) {
    narrowed.insert(narrowed.end(), bytes.data() + start, bytes.data() + start + kept);
  }
  bytes = std::move(narrowed);
}

std::string Tensor::text() const {
  std::string lengths;
  for (const int64_t length : shape) lengths += (lengths.empty() ? "" : ", ") + std::to_string(length);
  return element_of(dtype).name + ("[" + lengths + "]");
}

std::vector<char> read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (file && std::filesystem::is_regular_file(path)) {
    std::vector<char> bytes(std::filesystem::file_size(path));
    if (file.read(bytes.data(), bytes.size())) return bytes;
  }
  throw std::runtime_error("cannot read " + path.string());
}

void write_file(const std::filesystem::path& path, const std::vector<char>& bytes) {
  std::ofstream file(path, std::ios::binary);
  file.write(bytes.data(), bytes.size());
  file.close();
  if (!file) throw std::runtime_error("cannot write " + path.string());
}
