// Every operator that can be lowered, by family.
#pragma once

#include <string>

#include "lower/call.hpp"

namespace cupola::lowering {

Operators activation_operators();
Operators arithmetic_operators();
Operators attention_operators();
Operators convolution_operators();
Operators counting_operators();
Operators creation_operators();
Operators detection_operators();
Operators grouped_operators();
Operators indexing_operators();
Operators logic_operators();
Operators loss_operators();
Operators matrix_operators();
Operators normalisation_operators();
Operators pooling_operators();
Operators quantisation_operators();
Operators random_operators();
Operators rearranging_operators();
Operators recurrent_operators();
Operators reduction_operators();
Operators resampling_operators();
Operators size_operators();
Operators sorting_operators();
Operators view_operators();

struct Match {
  const Operator* op;
  Name name;          // of the functional form, without "aten::"
  bool in_place;      // the call writes its result to its first argument
  bool copies;        // it is a view's twin, such as permute_copy
  bool keeps_layout;  // eager lays the result out as it finds the first operand
};

// Throws Unsupported, with the reason, for an operator that no table has.
Match find_operator(const std::string& qualified_name);

}  // namespace cupola::lowering
