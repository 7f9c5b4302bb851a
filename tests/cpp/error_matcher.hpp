// EXPECT_THAT([&] { ... }, FailsWith(ErrorKind::BadFile, "truncated"))
#pragma once

#include <gmock/gmock.h>

#include "ir/error.hpp"

namespace cupola::test {

inline auto FailsWith(ErrorKind kind, const std::string& text) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::kind, kind), testing::Property(&Error::what, testing::HasSubstr(text))));
}

}  // namespace cupola::test
