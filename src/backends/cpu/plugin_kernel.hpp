#pragma once

#include "plan/backend.hpp"

namespace cupola::cpu {

// For a group whose core is a plugin. Throws Unsupported where that has no CPU kernel.
Tactic plugin_tactic(const Group& group);

}  // namespace cupola::cpu
