// The parts of a graph that can be narrow, and the marking of them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.hpp"

namespace cupola::precision {

// One activation, and all the products that multiply it by constant weights. They are narrow together or not at all.
struct Layer {
  NodeId site;
  std::vector<NodeId> products;
  std::vector<std::string> modules;  // of the products
  std::optional<int> channels;       // the axis of the site that every product sums over, where that is one axis
  bool convolves = false;
  bool follows_attention = false;
  bool has_own_scales = false;  // the site is the model's own Quantise
};

std::vector<Layer> find_layers(const Graph& graph, WeightFormat format, bool weights_only);

// How a layer's activation is rounded. Each channel is first multiplied by its factor, and its weights divided by it,
// which spends the few values of 8 bits on small channels as well as on large ones.
struct Scales {
  std::vector<float> factors;  // none where they would all be 1
  float low = 0, high = 0;     // of the activation, after that
  bool operator==(const Scales&) const = default;
};

constexpr float kLargestStoredFactor = 1024;  // that a cache may hold

struct Marking {
  WeightFormat format;
  std::vector<Scales> scales;  // for each layer; none where only the weights are narrow
  bool symmetric = false;      // int8 about zero only, as TensorRT needs
};

// Marks the layers for which `narrow` is set.
Graph mark_layers(const Graph& graph, std::span<const Layer> layers, const Marking& marking,
                  const std::vector<bool>& narrow);
// Computes each layer both ways. The graph has one more input for each, Bool [1], before the others: true is narrow.
Graph with_switches(const Graph& graph, std::span<const Layer> layers, const Marking& marking);

}  // namespace cupola::precision
