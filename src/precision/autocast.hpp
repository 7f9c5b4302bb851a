// Moves a float32 model's products, and the values between them, to 16 bits.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "precision/trial.hpp"

namespace cupola::precision {

// Ends the module of each node that the user keeps in float32.
constexpr std::string_view kExcludedMark = " [float32]";
inline std::string unmarked(const std::string& module) { return module.substr(0, module.rfind(kExcludedMark)); }

// The largest magnitudes of the values that float16 is not trusted with, by their position in `measured_values`.
using Misfits = std::map<size_t, double>;

// What is done to a graph before its values are measured or cast. Attention is then one node, with no scores to store.
Graph prepare_for_autocast(const Graph& graph);
std::vector<NodeId> measured_values(const Graph& graph);
// With no batches, only the constants are measured.
Misfits find_misfits(const Graph& graph, double threshold, std::span<const Batch> batches, const Bench& bench);

struct KeptWide {
  std::string module, reason;
  double largest = 0;
};

// `kept` gets the modules that would have been in 16 bits but for a misfit or the user's wish.
Graph autocast(const Graph& graph, DType low, const Misfits& misfits, std::vector<KeptWide>& kept);

}  // namespace cupola::precision
