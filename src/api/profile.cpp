// The C interface to profiles, and to the other forms of reports. docs/profiling.md lists the fields.
#include "runtime/profile.hpp"

#include <map>
#include <nlohmann/json.hpp>

#include "api/support.hpp"
#include "cupola/report.h"
#include "plan/sized_kernel.hpp"
#include "report/render.hpp"

namespace cupola::api {
namespace {

using Json = nlohmann::json;

std::string name_of(Arithmetic arithmetic) {
  return std::string(arithmetic.tf32 ? "tf32" : cupola::name_of(arithmetic.dtype));
}

const std::string& tactic_at(const PlannedStep& step, Sizes sizes) {
  const auto* sized = dynamic_cast<const SizedKernel*>(step.kernel.get());
  return sized != nullptr ? sized->parts()[sized->part_for(sizes)].tactic : step.tactic;
}

Json group_json(const StepProfile& measured, const Plan& plan, Sizes sizes, Backend& backend, Json& peaks) {
  const Step& step = plan.schedule().steps[measured.step];
  const Work& work = measured.work;
  const double moving = work.bytes / peak_bytes_per_second(backend);
  double multiplying = 0;
  if (work.arithmetic) {
    const double peak = peak_flops_per_second(backend, *work.arithmetic);
    peaks[name_of(*work.arithmetic)] = peak;
    multiplying = work.flops / peak;
  }
  const double least = std::max(moving, multiplying);
  return {{"work", describe(step.group)},
          {"modules", step.modules},
          {"tactic", tactic_at(plan.steps()[measured.step], sizes)},
          {"runs", measured.runs},
          {"seconds", measured.seconds},
          {"bytes", static_cast<uint64_t>(work.bytes)},
          {"flops", static_cast<uint64_t>(work.flops)},
          {"bound", multiplying > moving ? "compute" : "memory"},
          {"roofline_seconds", least},
          {"roofline_share", measured.seconds > 0 ? Json(least / measured.seconds) : Json()}};
}

std::string profile_report(const Engine& engine, std::span<const TensorRef> inputs, Stream stream) {
  const Graph& graph = engine.blueprint().graph;
  const std::vector<int64_t> hints = graph.size_hints();
  const Sizes sizes = inputs.empty() ? Sizes(hints) : engine.signature().check_inputs(inputs);
  const Plan& plan = engine.plan().branch(engine.signature().alternative_for(sizes));
  Backend& backend = engine.backend();
  const Profile measured = profile(graph, plan, engine.signature(), backend, sizes, inputs, stream);

  Json shapes = Json::array(), groups = Json::array(), peaks = Json::object();
  for (const Port& port : engine.signature().inputs()) {
    shapes.push_back(
        {{"name", port.name}, {"dtype", cupola::name_of(port.dtype)}, {"shape", evaluate(port.shape, measured.sizes)}});
  }
  for (const StepProfile& step : measured.steps)
    groups.push_back(group_json(step, plan, measured.sizes, backend, peaks));
  Json report = {{"kind", "profile"},
                 {"backend", backend.name()},
                 {"device", device_name(engine.device())},
                 {"fingerprint", backend.fingerprint()},
                 {"inputs", shapes},
                 {"seconds", measured.seconds},
                 {"peak_bytes_per_second", peak_bytes_per_second(backend)},
                 {"peak_flops_per_second", peaks},
                 {"modules", report::module_totals(groups)},
                 {"groups", groups}};
  return report::json_text(report);
}

}  // namespace
}  // namespace cupola::api

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_engine_profile(const cupola_engine* engine, const cupola_tensor* inputs, size_t input_count,
                                    void* stream, cupola_write_fn write, void* user) {
  return guarded([&] {
    required(write, "write");
    deliver(profile_report(*required(engine, "engine")->engine(), required(inputs, input_count, "inputs"), stream),
            write, user);
  });
}

cupola_status cupola_render(const char* json, size_t size, const char* format, cupola_write_fn write, void* user) {
  return guarded([&] {
    deliver(report::render({required(json, "json"), size}, required(format, "format")), write, user);
  });
}
