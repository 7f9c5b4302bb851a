#include "runtime/overlaps.hpp"

#include <algorithm>

#include "runtime/weights.hpp"

namespace cupola {

void note_overlaps(Blueprint& blueprint, std::vector<WeightSource> sources) {
  std::erase_if(sources, [](const WeightSource& source) { return source.tensor.bytes() == 0; });
  std::ranges::stable_sort(sources, {}, &WeightSource::begin);
  for (size_t next = 0; next < sources.size();) {
    const WeightSource& first = sources[next];
    std::string key;
    bool are_tied = true;
    uintptr_t end = 0;
    do {
      key += sources[next].name + '\0';
      are_tied = are_tied && is_same_tensor(first.tensor, sources[next].tensor);
      end = std::max(end, sources[next].end);
    } while (++next < sources.size() && sources[next].begin < end);
    if (!are_tied) blueprint.weights[key] = {};
  }
}

std::vector<std::string> overlapping_names(std::string_view key) {
  std::vector<std::string> names;
  for (size_t end = 0; (end = key.find('\0')) != std::string_view::npos; key.remove_prefix(end + 1)) {
    names.emplace_back(key.substr(0, end));
  }
  return names;
}

}  // namespace cupola
