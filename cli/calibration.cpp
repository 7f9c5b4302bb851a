// Gives the settings the batches that --calibration-data names.
#include <cupola/precision.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "commands.hpp"
#include "platform/system.hpp"
#include "tensor_files.hpp"
#include "torchscript.hpp"

namespace cupola::cli {
namespace {

std::vector<std::string> input_names(Arguments& arguments) {
  const std::string report =
      is_torchscript(arguments.file) ? inspect_torchscript(arguments) : Program::load(arguments.file).inspect({});
  const nlohmann::json parsed = nlohmann::json::parse(report);
  std::vector<std::string> names;
  for (const nlohmann::json& input : parsed.at("inputs")) names.push_back(input.at("name"));
  return names;
}

std::vector<HostTensor> in_order(std::vector<HostTensor> tensors, const std::vector<std::string>& names,
                                 const std::string& file) {
  std::vector<HostTensor> ordered;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(tensors, name, &HostTensor::name);
    if (found == tensors.end()) fail("the calibration data in '{}' has no tensor for the input '{}'", file, name);
    ordered.push_back(std::move(*found));
  }
  return ordered;
}

void add_batch(const Settings& settings, std::vector<HostTensor>& tensors) {
  std::vector<cupola_tensor> views;
  std::vector<std::vector<int64_t>> strides(tensors.size());
  for (HostTensor& tensor : tensors) {
    std::vector<int64_t>& own = strides[views.size()];
    for (int64_t stride = 1; tensor.column_major && own.size() < tensor.shape.size();) {
      own.push_back(std::exchange(stride, stride * tensor.shape[own.size()]));
    }
    views.push_back({tensor.bytes.data(),
                     {CUPOLA_DEVICE_CPU, 0},
                     static_cast<int32_t>(tensor.shape.size()),
                     tensor.dtype,
                     tensor.shape.data(),
                     own.empty() ? nullptr : own.data(),
                     0});
  }
  check(cupola_settings_add_batch(const_cast<cupola_settings*>(settings.handle()), CUPOLA_BATCH_CALIBRATION,
                                  views.data(), views.size()));
}

}  // namespace

void add_calibration_data(Arguments& arguments) {
  const nlohmann::json cache = nlohmann::json::parse(arguments.settings.get("calibration_cache_file"));
  if (cache.is_string()) require_different(cache.get<std::string>(), arguments.output);
  std::vector<std::string> names;
  for (const std::string& file : arguments.calibration_files) {
    require_different(file, arguments.output);
    std::vector<HostTensor> tensors = read_tensors(path_from_utf8(file));
    if (tensors.size() > 1) {
      if (names.empty()) names = input_names(arguments);
      tensors = in_order(std::move(tensors), names, file);
    }
    add_batch(arguments.settings, tensors);
  }
}

}  // namespace cupola::cli
