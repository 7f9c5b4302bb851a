// A model's weights by name, and their replacement.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>

#include "runtime/engine_file.hpp"

namespace cupola {

using NamedTensors = std::map<std::string, Tensor>;

// Tied weights are the same tensor: they have one address, type and shape.
bool is_same_tensor(const Tensor& a, const Tensor& b);
bool have_equal_values(const Tensor& a, const Tensor& b);
Tensor copy_of(const Tensor& tensor);

// Visits the constants and the first values of the state, with their names, in the graph's alternatives too.
void for_each_tensor(Graph& graph, const std::function<void(Tensor&, const std::string&)>& visit);

// Which of these tensors the graph holds, as Blueprint::weights says it.
std::map<std::string, NamedWeight> find_weights(Graph& graph, const NamedTensors& tensors);
// After a change to the graph: notes the weights that it no longer holds, which no refit may then pass over in silence.
void note_consumed_weights(Blueprint& blueprint);
// The names that the graph itself has: those of the weights in use, and one for each tied set.
std::map<std::string, NamedWeight> named_constants(Graph& graph);

// Puts the tensors in place of those that have their names, in every method. Throws, and changes nothing, where a name
// is unknown, a type or shape differs, or tied weights would differ.
void replace_weights(std::span<Blueprint> methods, const NamedTensors& tensors);

}  // namespace cupola
