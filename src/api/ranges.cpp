// The C interface to a program's ranges of sizes.
#include "cupola/ranges.h"

#include <fmt/format.h>

#include "api/support.hpp"
#include "import/size_math.hpp"
#include "import/size_ranges.hpp"
#include "ir/alternatives.hpp"
#include "lower/lower.hpp"
#include "passes/equivalence.hpp"
#include "platform/log.hpp"

namespace cupola::api {
namespace {

std::vector<aten::InputSpec> read_specs(const cupola_input_spec* first, size_t count) {
  std::vector<aten::InputSpec> specs;
  for (const auto* next = reinterpret_cast<const std::byte*>(first); specs.size() < count;) {
    const cupola_input_spec& given = sized(reinterpret_cast<const cupola_input_spec*>(next), "inputs");
    next += given.struct_size;
    const auto sizes = [&](const int64_t* shape) {
      const auto chosen = required(shape != nullptr ? shape : given.opt_shape, std::max(given.ndim, 0), "opt_shape");
      if (std::ranges::any_of(chosen, [](int64_t size) { return size < 0 || size > kUnbounded; })) {
        fail(ErrorKind::InvalidArgument, "input spec {} has a negative or enormous size", specs.size() + 1);
      }
      return std::vector<int64_t>(chosen.begin(), chosen.end());
    };
    specs.push_back({sizes(given.min_shape), sizes(given.opt_shape), sizes(given.max_shape)});
  }
  return specs;
}

// One guard that holds where all of them do.
Guard all_of(std::span<const Guard> guards) {
  Guard all;
  for (const Guard& guard : guards) {
    all.must_be_zero = max(all.must_be_zero, guard.must_be_zero);
    all.text += (all.text.empty() ? "" : " and ") + guard.text;
  }
  return all;
}

// Most branches on sizes only skip a broadcast or a mask, and give what the other side would. One graph then serves.
bool absorb(aten::Program& program, const aten::Program& other, const Graph& theirs) {
  aten::Program narrowed = program;
  narrowed.guards.clear();
  narrowed.alternatives.clear();
  Graph whole, ours;
  try {
    whole = lower(narrowed);
    replace_symbols(narrowed, aten::exprs_of(other.symbols), other.symbols);
    ours = lower(narrowed);
  } catch (const Error&) {
    return false;  // its operators do not fit those sizes
  }
  const auto on_inputs = [](const Graph& graph) {
    std::vector<Guard> guards = graph.guards;
    std::erase_if(guards, [&](const Guard& guard) { return graph.depends_on_a_count(guard.must_be_zero); });
    return guards;
  };
  if (!admits(program.symbols, on_inputs(whole), aten::hints_of(other.symbols)) || !compute_the_same(ours, theirs)) {
    return false;
  }

  // What either lowering assumed must hold too, or the comparison would say nothing.
  aten::Program region{.guards = on_inputs(theirs)};
  std::ranges::copy(on_inputs(ours), std::back_inserter(region.guards));
  const std::vector<Expr> sizes = aten::exprs_of(program.symbols);
  replace_symbols(region, sizes, {});
  for (size_t id = 0; id < sizes.size(); ++id) aten::guard_range(region.guards, sizes[id], other.symbols[id]);
  const Guard before = all_of(program.guards), added = all_of(region.guards);
  program.guards.clear();
  aten::add_guard(program.guards, 1 - min(before.must_be_zero, added.must_be_zero),
                  fmt::format("{}, or {}", before.text, added.text));
  return true;
}

aten::Program with_export(aten::Program program, aten::Program other) {
  if (!other.alternatives.empty()) fail(ErrorKind::InvalidArgument, "`other` must be a single export");
  join_ranges(program, other);
  const Graph theirs = lower(other);
  if (absorb(program, other, theirs)) return program;

  const Graph ours = lower(program);
  if (ours.symbols.size() > program.symbols.size() || theirs.symbols.size() > other.symbols.size()) {
    fail(ErrorKind::Unsupported, "the model both branches on a size and has sizes that depend on data");
  }
  // The state is made the same later on.
  const auto without_state = [](Graph graph) {
    std::erase_if(graph.inputs, [](const GraphInput& input) { return input.initial_state.has_value(); });
    return graph;
  };
  if (!have_one_signature(without_state(ours), without_state(theirs), theirs.size_hints())) {
    fail(ErrorKind::Unsupported, "the shapes of the model's results follow another rule at those sizes");
  }
  log(LogLevel::Info, fmt::format("the model takes another branch at sizes [{}], which gets a plan of its own",
                                  fmt::join(theirs.size_hints(), ", ")));
  program.alternatives.push_back(std::move(other));
  return program;
}

}  // namespace
}  // namespace cupola::api

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_program_add_profile(cupola_program* program, const cupola_input_spec* inputs, size_t input_count) {
  return guarded([&] {
    aten::InputShapes shapes;
    for (aten::InputSpec& spec : read_specs(inputs, input_count)) shapes.push_back(std::move(spec.opt));
    aten::add_profile(required(program, "program")->program, shapes);
  });
}

cupola_status cupola_program_find_gap(const cupola_program* program, const cupola_input_spec* inputs,
                                      size_t input_count, cupola_write_fn write, void* user) {
  return guarded([&] {
    const auto gap = aten::find_gap(required(program, "program")->program, read_specs(inputs, input_count));
    std::vector<std::string> shapes;
    for (const auto& shape : gap.value_or(aten::InputShapes{})) shapes.push_back(shape_text(shape));
    deliver(gap ? fmt::format("[{}]", fmt::join(shapes, ", ")) : "null", write, user);
  });
}

cupola_status cupola_program_add_export(cupola_program* program, const cupola_program* other) {
  return guarded([&] {
    aten::Program& joined = required(program, "program")->program;
    joined = with_export(joined, required(other, "other")->program);
  });
}
