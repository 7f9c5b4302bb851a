// The files of page/, built into the library.
#pragma once

namespace cupola::report {

extern const char *const kPageHead, *const kPageStyle, *const kPageCharts, *const kPageScript;

}  // namespace cupola::report
