#include "api/buffer_report.hpp"

#include <map>
#include <nlohmann/json.hpp>

#include "fuse/program.hpp"
#include "plan/arena.hpp"

namespace cupola::api {
namespace {

using Json = nlohmann::json;

Json buffer_json(const Buffer& buffer, const Graph& graph, Sizes sizes) {
  Json json = {{"kind", "temporary"}, {"dtype", name_of(buffer.dtype)}, {"bytes", bytes_of(buffer, sizes)}};
  if (buffer.kind == Buffer::Kind::Constant) json["kind"] = "weight";
  if (buffer.kind == Buffer::Kind::Input) {
    json["kind"] = graph.inputs[buffer.index].initial_state ? "state" : "input";
    json["name"] = graph.inputs[buffer.index].name;
  }
  const bool is_output = buffer.kind == Buffer::Kind::Output && buffer.index < std::ssize(graph.outputs);
  if (is_output && !graph.outputs[buffer.index].symbol) {
    json["kind"] = "output";
    json["name"] = graph.outputs[buffer.index].name;
  }
  return json;
}

}  // namespace

void add_buffers(Json& report, const Graph& graph, const Plan& plan) {
  const Schedule& schedule = plan.schedule();
  const std::vector<int64_t> sizes = graph.size_hints();
  // Nothing runs, so any address serves to learn the offsets.
  Binding binding = plan.bind(sizes);
  binding.set_arena(reinterpret_cast<void*>(kDeviceAlignment));
  const auto offset_of = [](const void* address) { return reinterpret_cast<uintptr_t>(address) - kDeviceAlignment; };
  std::map<size_t, const Launch*> first_launch;
  for (size_t i = 0; i < binding.steps().size(); ++i) first_launch.emplace(binding.steps()[i], &binding.launches()[i]);

  Json buffers = Json::array();
  std::map<int, size_t> numbers;
  for (size_t id = 0, position = 0; id < schedule.steps.size(); ++id) {
    if (!plan.steps()[id].kernel) continue;
    const Step& step = schedule.steps[id];
    const Launch* launch = first_launch[id];
    Json reads = Json::array(), writes = Json::array();
    for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
      const Buffer& used = schedule.buffers[step.buffers[slot]];
      const bool scratch = is_scratch(step.group, static_cast<int>(slot));
      if (scratch && launch != nullptr && launch->slots[slot] == nullptr) continue;
      const int whole = whole_buffer(schedule.buffers, step.buffers[slot]);
      const auto [number, is_new] = numbers.emplace(whole, buffers.size());
      if (is_new) buffers.push_back(buffer_json(schedule.buffers[whole], graph, sizes));
      (step.group.slots[slot].written || scratch ? writes : reads).push_back(number->second);
      if (launch == nullptr || schedule.buffers[whole].kind != Buffer::Kind::Temporary) continue;
      const size_t lead = used.lead * evaluate(slice_stride(used.dtype, used.count), sizes);
      buffers[number->second]["offset"] = offset_of(launch->slots[slot]) - lead * size_of(used.dtype);
    }
    if (launch != nullptr && launch->workspace != nullptr) {
      writes.push_back(buffers.size());
      buffers.push_back({{"kind", "workspace"},
                         {"bytes", launch->kernel->workspace_bytes(sizes)},
                         {"offset", offset_of(launch->workspace)}});
    }
    report["groups"][position++].update({{"reads", reads}, {"writes", writes}});
  }
  report["buffers"] = std::move(buffers);
}

}  // namespace cupola::api
