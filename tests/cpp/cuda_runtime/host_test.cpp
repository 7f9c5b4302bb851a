// The parts of the CUDA backend that need no GPU.
#include <gmock/gmock.h>

#include <fstream>
#include <random>

#include "backends/cuda/compile.hpp"
#include "backends/cuda/digest.hpp"
#include "backends/cuda/launcher.hpp"
#include "backends/cuda/library_kernel.hpp"
#include "backends/cuda/nvrtc.hpp"
#include "ir/builder.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

class InScratchFolder : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  fs::path make_file(const fs::path& relative) const {
    fs::create_directories((root_ / relative).parent_path());
    std::ofstream(root_ / relative) << "not a library";
    return root_ / relative;
  }

  const std::string unique_ = std::to_string(std::random_device()());
  const fs::path root_ = fs::temp_directory_path() / ("cupola test " + unique_);
  const LibrarySpec spec_ = {"Widget", {"libwidget.so.13", "libwidget.so.12"}, "Install a widget."};
};

using Loader = InScratchFolder;

TEST_F(Loader, FindsEveryLayout) {
  int count = 0;
  for (const char* folder :
       {"lib64", "lib", "targets/sbsa-linux/lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "nvidia/cu13/lib",
        "lib/python3.12/site-packages/nvidia/cudnn/lib", "Lib/site-packages/nvidia/cu13/bin/x86_64",
        "Lib/site-packages/torch/lib", "bin", "bin/x64", "bin/12.9", "lib/x64", "Library/bin"}) {
    const fs::path install = std::to_string(count++);
    const fs::path file = make_file(install / folder / "libwidget.so.12");
    EXPECT_EQ(locate_library(spec_, library_folders(root_ / install)), file) << folder;
  }
}

TEST_F(Loader, FindsWhereInstallersPutThem) {
  int count = 0;
  for (const char* folder : {"usr/local/cuda/lib64", "usr/local/cuda-12.6/targets/aarch64-linux/lib", "opt/cuda/lib64",
                             "usr/lib/aarch64-linux-gnu", "usr/lib64", "NVIDIA GPU Computing Toolkit/CUDA/v12.8/bin",
                             "NVIDIA GPU Computing Toolkit/CUDA/v13.0/bin/x64", "NVIDIA/CUDNN/v9.14/bin/12.9"}) {
    const fs::path top = std::to_string(count++);
    const fs::path file = make_file(top / folder / "libwidget.so.12");
    EXPECT_EQ(locate_library(spec_, system_folders(root_ / top)), file) << folder;
  }
}

TEST_F(Loader, ComparesVersionsInFolderNamesAsNumbers) {
  make_file("NVIDIA/CUDNN/v9.9/bin/libwidget.so.12");
  const fs::path newest = make_file("NVIDIA/CUDNN/v9.10/bin/libwidget.so.12");
  EXPECT_EQ(locate_library(spec_, system_folders(root_)), newest);
}

TEST_F(Loader, TakesTheNewerVersionAndNoStub) {
  make_file("lib64/stubs/libwidget.so.13");
  EXPECT_EQ(locate_library(spec_, library_folders(root_)), std::nullopt);
  make_file("lib64/libwidget.so.12");
  const fs::path newer = make_file("lib64/libwidget.so.13");
  EXPECT_EQ(locate_library(spec_, library_folders(root_)), newer);
}

TEST_F(Loader, TheUsersRootComesFirst) {
  const fs::path file = make_file("lib/libwidget.so.12");
  const std::string before = environment_variable("CUDNN_ROOT").value_or("");
  set_environment_variable("CUDNN_ROOT", to_utf8(root_));
  const Folders folders = search_folders();
  set_environment_variable("CUDNN_ROOT", before);
  EXPECT_EQ(folders.at(0), root_);
  EXPECT_EQ(locate_library(spec_, folders), file);
}

TEST_F(Loader, AMissSaysWhereItLookedAndWhatToDo) {
  const fs::path damaged = make_file("lib/libwidget.so.13");
  fs::create_directories(root_ / "lib64");
  EXPECT_THAT([&] { open_library(spec_, library_folders(root_)); },
              ThrowsMessage<Error>(AllOf(StartsWith("Widget could not be opened. Install a widget."),
                                         HasSubstr("Tried " + to_utf8(damaged)),
                                         HasSubstr("Looked in " + to_utf8(root_ / "lib64")))));
}

TEST(Doctor, GivesAVersionOrAProblemForEachLibrary) {
  const std::vector<Finding> findings = diagnose();
  ASSERT_EQ(findings.size(), 4 + device_count());
  for (const Finding& finding : findings)
    EXPECT_NE(finding.usable ? finding.version : finding.problem, "") << finding.name;
}

TEST(Backend, AMissingGpuIsAnError) {
  EXPECT_FALSE(has_usable_gpu(device_count()));
  EXPECT_FALSE(has_usable_gpu(-1));
  EXPECT_THAT([] { make_backend(device_count()); }, ThrowsMessage<Error>(HasSubstr("driver")));
}

class Compiler : public InScratchFolder {
 protected:
  void SetUp() override { set_environment_variable("CUPOLA_CACHE_DIR", to_utf8(root_)); }
  void TearDown() override {
    set_environment_variable("CUPOLA_CACHE_DIR", cache_before_);
    InScratchFolder::TearDown();
  }

  // No other test has compiled it.
  std::string source(std::string_view body = "*p = infinity();") const {
    return fmt::format("// {}\n#include \"common.cuh\"\nextern \"C\" __global__ void k(float* p) {{ {} }}", unique_,
                       body);
  }

  int cached_files() const {
    std::error_code missing;
    return static_cast<int>(std::distance(fs::directory_iterator(root_ / "kernels", missing), {}));
  }

  const std::string cache_before_ = environment_variable("CUPOLA_CACHE_DIR").value_or("");
};

TEST_F(Compiler, CompilesEachSourceOnceForEachArchitecture) {
  const auto first = compile({.arch = 90}, source(), "k");
  EXPECT_THAT(first->binary->image, StartsWith("\177ELF"));
  EXPECT_EQ(compile({.arch = 90}, source(), "k"), first);
  EXPECT_EQ(cached_files(), 1);
  EXPECT_NE(compile({.arch = 75}, source(), "k")->binary->key, first->binary->key);
  EXPECT_NE(compile({.arch = 90}, source("*p = 1;"), "k")->binary->image, first->binary->image);
  EXPECT_EQ(cached_files(), 3);
}

TEST_F(Compiler, AnErrorCarriesTheLogAndIsNotCached) {
  EXPECT_THAT([&] { compile({}, source("*p = no_such_name;"), "k"); },
              ThrowsMessage<Error>(AllOf(HasSubstr("no_such_name"), HasSubstr("sm_90"))));
  EXPECT_EQ(cached_files(), 0);
}

TEST_F(Compiler, AGpuNewerThanTheCompilerGetsPtx) {
  EXPECT_THAT(compile({.arch = 990}, source(), "k")->binary->image, HasSubstr(".entry k"));
}

TEST_F(Compiler, PreloadedBinariesNeedNoCompiler) {
  const std::string broken = source("this does not compile");
  preload_binaries({{binary_key(90, broken), "the image"}});
  const CompileRecorder recorder;
  EXPECT_EQ(compile({.arch = 90}, broken, "k")->binary->image, "the image");
  EXPECT_EQ(recorder.binaries.size(), 1);
  EXPECT_THROW(compile({.arch = 75}, broken, "k"), Error);
}

TEST_F(Compiler, TheStridedCopyAndTheDigestCompile) {
  for (const int arch : {75, 90}) {
    EXPECT_NO_THROW(StridedCopy({.arch = arch}));
    EXPECT_NO_THROW(Digester({.arch = arch}));
  }
}

TEST(Upcoming, IsTheNextSizeableRunOfConstants) {
  const std::vector<std::byte> memory(24 << 20);
  const std::span<const std::byte> all(memory);
  std::vector<Launch> launches(5);
  launches[1].constants = {all.first(100)};
  launches[2].constants = {all.subspan(2 << 20, 1024), all.subspan(1 << 20, (1 << 20) - 100)};
  launches[4].constants = {all.subspan(4 << 20)};
  std::vector<std::pair<ptrdiff_t, size_t>> found;
  for (const auto bytes : find_upcoming(launches))
    found.emplace_back(bytes.empty() ? 0 : bytes.data() - all.data(), bytes.size());
  const std::pair<ptrdiff_t, size_t> merged(1 << 20, (1 << 20) + 1024);
  const std::pair<ptrdiff_t, size_t> capped(4 << 20, 8 << 20);
  EXPECT_THAT(found, ::testing::ElementsAre(merged, merged, capped, capped, std::pair<ptrdiff_t, size_t>()));
}

// The epilogue that libraries see in finish(product, bias, residual), as words.
std::string matched(int64_t rows, const std::function<Value(Value, Value, Value)>& finish, bool external = false) {
  Graph graph;
  Builder builder(graph);
  const auto input = [&](Shape shape) {
    return builder.input(fmt::format("x{}", graph.size()), DType::F16, std::move(shape));
  };
  const Value product = matmul(input({1, rows, 32}), input({1, 24, 32}));
  builder.output("y", finish(product, input({24}), input({1, rows, 24})));
  Group group = fuse(graph).steps.at(0).group;
  for (Slot& slot : group.slots) slot.external = external;
  const std::optional<SimpleEpilogue> found = match_simple_epilogue(group);
  if (!found) return "none";
  return fmt::format("product{}{}{}", found->bias ? " bias" : "", found->residual ? " residual" : "",
                     found->relu ? " relu" : "");
}

Value at_least(Value x, double low) { return apply(Op::Max, {x, fill_like(x, low)}); }

TEST(SimpleEpilogue, MatchesOnlyWhatLibrariesCompute) {
  const auto everything = [](Value p, Value b, Value r) { return at_least(r + (p + b), 0); };
  EXPECT_EQ(matched(16, everything), "product bias residual relu");
  EXPECT_EQ(matched(1, everything), "product bias residual relu");
  EXPECT_EQ(matched(16, everything, true), "none");
  EXPECT_EQ(matched(16, [](Value p, Value, Value) { return p; }), "product");
  EXPECT_EQ(matched(16, [](Value p, Value b, Value) { return b + p; }), "product bias");
  EXPECT_EQ(matched(16, [](Value p, Value, Value r) { return p + r; }), "product residual");
  EXPECT_EQ(matched(16, [](Value p, Value b, Value) { return apply(Op::Gelu, {p + b}); }), "none");
  EXPECT_EQ(matched(16, [](Value p, Value b, Value r) { return at_least(p + b, 0) + r; }), "none");
  EXPECT_EQ(matched(16, [](Value p, Value, Value) { return at_least(p, 1); }), "none");
  EXPECT_EQ(matched(16, [](Value p, Value, Value) { return p + p; }), "none");
  EXPECT_EQ(matched(16, [](Value p, Value b, Value) { return p + b + b; }), "none");
  EXPECT_EQ(matched(16, [](Value p, Value, Value r) { return p - r; }), "none");
  EXPECT_EQ(matched(16, [](Value p, Value, Value) { return cast(p, DType::F32); }), "none");
}

}  // namespace
}  // namespace cupola::cuda
