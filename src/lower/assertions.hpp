#pragma once

#include <span>

#include "ir/builder.hpp"

namespace cupola {

// Makes a call of the finished graph fail unless each of these 0-d Bools is true. Graph::assertions has the messages.
void require_at_run_time(Builder& builder, std::span<const Value> conditions);

}  // namespace cupola
