// Instructions that the processor has, beyond those that Highway reports.
#pragma once

namespace cupola {

struct ProcessorFeatures {
  bool avx512_vnni = false, avx_vnni = false, neon_dot = false;
};

// It says nothing of whether the system saves the wide registers. Highway's choice of targets does.
ProcessorFeatures processor_features();

}  // namespace cupola
