// What each launch of a list adds to the list's time.
#pragma once

#include <functional>
#include <vector>

#include "plan/backend.hpp"

namespace cupola {

// The launches always run whole and in order, so each finds the caches and the data that a call would give it.
// `restore` is called before each round of runs, to undo what they do to their inputs.
std::vector<double> time_launches(Backend& backend, std::span<const Launch> launches, Sizes sizes,
                                  const std::function<void()>& restore);

}  // namespace cupola
