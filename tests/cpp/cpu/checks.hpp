// Runs graphs on the CPU backend, and compares the results with plain evaluation.
#pragma once

#include <functional>
#include <vector>

#include "cases/cases.hpp"

namespace cupola::testing {

constexpr FuseOptions kWholeSteps{.pairs = true, .stages = true, .waves = true};

void for_each_instruction_set(const std::function<void()>& check);

// Runs each step apart, on poisoned memory and with guard bytes after every slot. The last tactic is Winograd's
// method wherever that is offered.
std::vector<Tensor> run_guarded(const Graph& graph, const std::vector<Tensor>& inputs, Sizes sizes,
                                bool last_tactic = false, const FuseOptions& options = kWholeSteps);
std::vector<Tensor> inputs_of(const Model& model, Sizes sizes);
void compare(const std::vector<Tensor>& expected, const std::vector<Tensor>& actual, const std::vector<int64_t>& sizes,
             double tolerance);
// Each run of the model, with each instruction set.
void check(const Model& model, double tolerance, bool last_tactic = false);

// Unoptimised and under a sanitizer, the plain evaluation of a large case takes minutes.
bool is_light_run();

}  // namespace cupola::testing
