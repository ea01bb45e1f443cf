// Runs the folder that TRTModule.export() wrote, on raw files. See docs/guide/cpp-and-triton.md.
#include <algorithm>
#include <cctype>
#include <cstdio>
#include <iostream>
#include <regex>
#include <sstream>
#include <stdexcept>

#include "engine.h"
#include "manifest.h"

namespace {

constexpr char kUsage[] =
    "usage: run_export EXPORT_FOLDER OUTPUT_FOLDER NAME=FILE[:SHAPE] ...\n"
    "  Give each input once. FILE is raw, row-major and in the engine's own dtype.\n"
    "  SHAPE, such as 1x3x512x1024, is needed if the input has a dynamic axis.\n";

// `source` is FILE[:SHAPE]. Nine digits fit TensorRT 8's 32-bit lengths.
void fill(const std::string& name, Tensor& input, std::string source) {
  std::smatch match;
  if (std::regex_search(source, match, std::regex(R"(:(\d{1,9}(x\d{1,9})*)$)"))) {
    Shape shape;
    std::istringstream lengths(match[1]);
    for (std::string length; std::getline(lengths, length, 'x');) shape.push_back(std::stoll(length));
    if (shape.size() != input.shape.size()) {
      throw std::runtime_error(name + " is " + input.text() + ", so its shape cannot be " + match.str(1));
    }
    input.shape = shape;
    source.resize(match.position());
  } else if (std::count(input.shape.begin(), input.shape.end(), -1)) {
    throw std::runtime_error(name + " is " + input.text() + ", so give its shape too: " + name + "=FILE:SHAPE");
  }
  input.bytes = read_file(source);
}

Tensors read_inputs(Tensors inputs, std::vector<std::string> arguments) {
  for (auto& [name, input] : inputs) {
    const std::string prefix = name + "=";
    const auto given = std::find_if(arguments.begin(), arguments.end(),
                                    [&](const std::string& argument) { return argument.rfind(prefix, 0) == 0; });
    if (given == arguments.end()) throw std::runtime_error("the input " + name + ", " + input.text() + ", is missing");
    fill(name, input, given->substr(prefix.size()));
    arguments.erase(given);
  }
  if (!arguments.empty()) throw std::runtime_error(arguments[0] + " names no input, or one that was already given");
  return inputs;
}

// A tensor's name may have any character, such as '/'. Those are spelled as in a URL.
std::string file_name(const std::string& name) {
  std::string plain;
  for (const unsigned char character : name) {
    char escaped[4];
    std::snprintf(escaped, sizeof(escaped), std::isalnum(character) || character == '_' ? "%c" : "%%%02X", character);
    plain += escaped;
  }
  return plain + ".bin";
}

void run(const std::filesystem::path& folder, const std::filesystem::path& results,
         std::vector<std::string> arguments) {
  const Manifest manifest(folder);
  if (const auto library = manifest.plugins()) load_plugins(*library);
  Engine engine(manifest.engine());

  const Tensors inputs = read_inputs(engine.inputs(), std::move(arguments));
  manifest.check_conditions(inputs);
  manifest.check_limits(inputs);
  Tensors outputs = engine.run(inputs);
  manifest.check_outputs(outputs);
  manifest.cut_padding(outputs);

  std::filesystem::create_directories(results);
  for (const auto& [name, output] : outputs) {
    write_file(results / file_name(name), output.bytes);
    std::cout << file_name(name) << ' ' << output.text() << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << kUsage;
    return 2;
  }
  try {
    run(argv[1], argv[2], {argv + 3, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "run_export: " << error.what() << '\n';
    return 1;
  }
}
