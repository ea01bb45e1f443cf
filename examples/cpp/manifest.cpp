#include "manifest.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

using nlohmann::json;

namespace {

const Tensor& named(const Tensors& tensors, const json& name) {
  const auto found = tensors.find(name.get<std::string>());
  if (found == tensors.end()) throw std::runtime_error("the manifest has " + name.dump() + ", and the engine has not");
  return found->second;
}

// Doubles hold every size exactly. False is 0.
double evaluate(const json& expression, const Tensors& inputs) {
  if (expression.is_boolean()) return expression.get<bool>();
  if (expression.is_number()) return expression.get<double>();
  const auto op = expression.at(0).get<std::string>();
  if (op == "size") return named(inputs, expression.at(1)).shape.at(expression.at(2).get<size_t>());

  const double a = evaluate(expression.at(1), inputs);
  if (op == "not") return !a;
  if (op == "float") return a;
  if (op == "sqrt") return std::sqrt(a);
  if (op == "log") return std::log(a);
  if (op == "log2") return std::log2(a);
  if (op == "floor") return std::floor(a);
  if (op == "ceil") return std::ceil(a);
  if (op == "trunc") return std::trunc(a);
  if (op == "round") return std::nearbyint(a);

  const double b = evaluate(expression.at(2), inputs);
  if (op == "+") return a + b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "//") return std::floor(a / b);
  if (op == "%") return a - std::floor(a / b) * b;
  if (op == "**") return std::pow(a, b);
  if (op == "max") return std::fmax(a, b);
  if (op == "min") return std::fmin(a, b);
  if (op == "==") return a == b;
  if (op == "!=") return a != b;
  if (op == "<") return a < b;
  if (op == "<=") return a <= b;
  if (op == "and") return a && b;
  if (op == "or") return a || b;
  throw std::runtime_error("the manifest has the unknown operator " + op);
}

}  // namespace

Manifest::Manifest(const std::filesystem::path& folder) : folder_(folder) {
  const std::filesystem::path path = folder / "manifest.json";
  json_ = json::parse(read_file(path), nullptr, /*allow_exceptions=*/false);
  if (!json_.is_object() || json_["format"] != "torch2trt-export") {
    throw std::runtime_error(path.string() + " is not the manifest of a torch2trt export");
  }
  if (json_.contains("state")) {
    throw std::runtime_error(path.string() + " has state, which this example does not carry from call to call");
  }
  for (const json& input : json_["inputs"]) {
    if (input.contains("profiles")) {
      throw std::runtime_error(path.string() + " has several shape profiles, and this example chooses none of them");
    }
  }
  if (const json& version = json_["format_version"]; version != 1 && version != 2) {
    throw std::runtime_error(path.string() + " has format version " + version.dump() + ", not 1 or 2");
  }
}

std::filesystem::path Manifest::engine() const { return folder_ / json_.at("engine").get<std::string>(); }

std::optional<std::filesystem::path> Manifest::plugins() const {
  if (json_.at("plugins").is_null()) return std::nullopt;
  return folder_ / json_.at("plugins").get<std::string>();
}

// The lists below are null for an engine that was built elsewhere. A loop over null does nothing.

void Manifest::check_conditions(const Tensors& inputs) const {
  for (const json& condition : json_.at("conditions")) {
    if (!evaluate(condition.at("test"), inputs)) throw std::runtime_error(condition.at("message").get<std::string>());
  }
}

void Manifest::check_limits(const Tensors& inputs) const {
  for (const json& limit : json_.value("limits", json())) {  // version 1 has none
    const Tensor& input = named(inputs, limit.at("input"));
    const json& takes = limit.at("takes");
    const double magnitude = limit.at("magnitude").get<double>();
    for (size_t index = 0, count = input.count(); index < count; ++index) {
      const double value = input.number(index);
      if (std::abs(value) <= magnitude) continue;
      const std::string text = std::isnan(value) ? "nan" : std::to_string(value);
      if (std::find(takes.begin(), takes.end(), text) != takes.end()) continue;
      throw std::runtime_error(limit.at("input").get<std::string>() + " holds " + text +
                               ", which this engine is not built for. Convert the model on such a sample.");
    }
  }
}

void Manifest::check_outputs(const Tensors& outputs) const {
  for (const json& check : json_.at("checks")) {
    const Tensor& values = named(outputs, check.at("output"));
    const json& messages = check.at("messages");
    for (size_t index = 0; index < messages.size(); ++index) {
      const bool passes = std::abs(values.number(index)) < check.at("below").get<double>();  // NaN does not
      if (!passes) throw std::runtime_error(messages.at(index).get<std::string>());
    }
  }
}

void Manifest::cut_padding(Tensors& outputs) const {
  for (const json& output : json_.at("outputs")) {
    for (const json& padded : output.at("padded")) {
      const double length = named(outputs, padded.at("lengths")).number(padded.at("index").get<size_t>());
      Tensor& tensor = outputs.at(output.at("name").get<std::string>());
      tensor.narrow(padded.at("axis").get<size_t>(), static_cast<int64_t>(length));
    }
  }
}
