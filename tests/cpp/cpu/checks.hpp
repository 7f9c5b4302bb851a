// Runs graphs on the CPU backend, and compares the results with plain evaluation.
#pragma once

#include <functional>
#include <vector>

#include "cases/cases.hpp"
#include "plan/backend.hpp"

namespace cupola::testing {

constexpr FuseOptions kWholeSteps{.pairs = true, .stages = true, .waves = true};

void for_each_instruction_set(const std::function<void()>& check);

// Gives another kernel than the first tactic's, or null.
using Preferred = std::function<std::shared_ptr<const Kernel>(const Group&, Sizes)>;

// Runs each step apart, on poisoned memory and with guard bytes after every slot.
std::vector<Tensor> run_guarded(const Graph& graph, const std::vector<Tensor>& inputs, Sizes sizes,
                                const Preferred& preferred = {}, const FuseOptions& options = kWholeSteps);
std::vector<Tensor> inputs_of(const Model& model, Sizes sizes);
void compare(const std::vector<Tensor>& expected, const std::vector<Tensor>& actual, const std::vector<int64_t>& sizes,
             double tolerance);
// The reference rounds after every node, so the coarsest type in the graph sets the bound.
double tolerance_for(const Graph& graph);
// Each run of the model, with each instruction set.
void check(const Model& model, double tolerance, const Preferred& preferred = {});

// Roughly, the operations of a plain evaluation.
int64_t cost_of(const Model& model);
// Unoptimised and under a sanitizer, the plain evaluation of a large case takes minutes.
bool is_light_run();

}  // namespace cupola::testing
