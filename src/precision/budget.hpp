// Measures what lower precision costs, and raises layers until that is within a budget.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "precision/layers.hpp"
#include "precision/trial.hpp"

namespace cupola::precision {

// Compares a graph's results with those of the model as it was given, on a few batches.
class Judge {
 public:
  // The first `outputs` results of `original` are the model's.
  Judge(const Trial& original, size_t outputs, std::span<const Batch> batches);

  // The error of the worst output, as docs/precision.md defines it. `switches` go before the model's inputs.
  double error_of(const Trial& trial, const Batch& switches = {}) const;
  // The same on a few samples only, for ranking.
  double rough_error_of(const Trial& trial, const Batch& switches) const;

 private:
  double error_on(size_t count, const Trial& trial, const Batch& switches) const;

  std::vector<Batch> batches_, expected_;
};

struct Outcome {
  std::vector<bool> narrow;           // for each layer
  std::vector<double> sensitivities;  // the error of each when it alone is narrow; none where none had to be raised
  double error = 0;
};

// The error is the largest of the markings'. It may still be above the budget, where it is with no narrow layer at all.
Outcome fit_budget(const Graph& graph, std::span<const Layer> layers, std::span<const Marking> markings, double budget,
                   const Judge& judge, const Bench& bench);

}  // namespace cupola::precision
