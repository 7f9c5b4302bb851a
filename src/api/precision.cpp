// The C interface to calibration data.
#include "cupola/precision.h"

#include "api/support.hpp"
#include "api/tensor_import.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_settings_add_batch(cupola_settings* settings, cupola_batch_use use, const cupola_tensor* inputs,
                                        size_t input_count) {
  return guarded([&] {
    constexpr size_t kMostBytes = size_t{4} << 30;
    Settings& values = required(settings, "settings")->values;
    std::vector<Batch>& batches = use == CUPOLA_BATCH_EXAMPLE ? values.examples : values.calibration;
    Batch batch;
    size_t bytes = 0;
    for (const cupola_tensor& input : required(inputs, input_count, "inputs")) {
      const std::string name = fmt::format("{} of batch {}", batch.size(), batches.size());
      const cupola_named_tensor named{name.c_str(), input};
      bytes += batch.emplace_back(import_tensors({&named, 1}).tensors.at(name)).bytes();
    }
    for (const Batch& earlier : batches) {
      for (const Tensor& tensor : earlier) bytes += tensor.bytes();
    }
    if (use != CUPOLA_BATCH_EXAMPLE && bytes > kMostBytes) {
      fail(ErrorKind::InvalidArgument,
           "the calibration data is over the limit of 4 GiB; a few hundred samples suffice");
    }
    batches.push_back(std::move(batch));
  });
}

cupola_status cupola_settings_clear_batches(cupola_settings* settings) {
  return guarded([&] {
    required(settings, "settings")->values.calibration.clear();
    settings->values.examples.clear();
  });
}
