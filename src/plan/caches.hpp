// Where a plan's options say that compiled kernels and tuning results are kept.
#pragma once

#include "plan/options.hpp"
#include "platform/cache.hpp"
#include "platform/system.hpp"

namespace cupola {

inline CachePolicy kernel_cache(const PlanOptions& options) {
  return {options.read_cache, options.write_cache, path_from_utf8(options.cache_directory), options.cache_limit};
}

inline CachePolicy tuning_cache(const PlanOptions& options) {
  CachePolicy policy = kernel_cache(options);
  if (!options.tuning_directory.empty()) policy.directory = path_from_utf8(options.tuning_directory);
  return policy;
}

}  // namespace cupola
