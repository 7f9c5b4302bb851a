# Writes OUTPUT, which defines kernel_files() to hold FILES. They go in as arrays, since MSVC limits string literals.
set(arrays "")
set(entries "")
set(count 0)
foreach(file IN LISTS FILES)
  file(READ "${file}" hex HEX)
  string(REGEX REPLACE "(................................)" "\\1\n" hex "${hex}")
  string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," bytes "${hex}")
  get_filename_component(name "${file}" NAME)
  string(APPEND arrays "const unsigned char kText${count}[] = {${bytes}0};\n")
  string(APPEND entries "{\"${name}\", reinterpret_cast<const char*>(kText${count})},\n")
  math(EXPR count "${count} + 1")
endforeach()
file(WRITE "${OUTPUT}" "#include \"backends/cuda/kernel_files.hpp\"
namespace cupola::cuda {
namespace {
${arrays}}
std::vector<KernelFile> kernel_files() { return {${entries}}; }
}
")
