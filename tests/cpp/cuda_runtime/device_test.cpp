// Graphs, streams, copies and library calls on a real GPU.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/launcher.hpp"
#include "ir/builder.hpp"
#include "ir/error.hpp"
#include "platform/log.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

using ::testing::Each;

constexpr int kCount = 512;

// Adds the size of its cluster, slowly, so that a missing wait shows. A negative input is an index error.
class AddKernel final : public CudaKernel {
 public:
  AddKernel(const Gpu& gpu, unsigned cluster)
      : cluster_(cluster),
        function_(compile(gpu, R"(
    #include "common.cuh"
    struct Arguments { const int* from; int* to; int* flag; };
    extern "C" __global__ void add(const Arguments p) {
      let_next_start();
      wait_for_previous();
      const int i = blockIdx.x * blockDim.x + threadIdx.x, value = p.from[i];
      int cluster = 1;
    #if __CUDA_ARCH__ >= 900
      asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(cluster));
    #endif
      for (const i64 start = clock64(); clock64() - start < 200000;) {}
      if (value < 0) *p.flag = 1;
      p.to[i] = value + cluster;
    })",
                          "add")) {}

  void enqueue(Launcher& launcher, const Call& call) const override {
    Arguments arguments;
    arguments.add(call.slots[0]);
    arguments.add(call.slots[1]);
    arguments.add(launcher.index_error_flag());
    launcher.launch(*function_, {.blocks = {kCount / 128, 1, 1}, .cluster = cluster_}, arguments);
  }

 private:
  unsigned cluster_;
  std::shared_ptr<const Function> function_;
};

class WithGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_usable_gpu()) GTEST_SKIP() << "there is no GPU";
    backend_ = make_backend(0);
    queue_ = backend_->make_queue();
    // A graph that cannot be recorded is only a warning, and the results would still be right.
    set_log_sink([](LogLevel level, std::string_view message) {
      EXPECT_GT(level, LogLevel::Warning) << message;
      fmt::print("{}\n", message);
    });
  }
  void TearDown() override { set_log_sink({}); }

  void* upload(const void* data, size_t bytes) {
    void* address = memory_.emplace_back(backend_->allocate(bytes)).get();
    backend_->upload(address, data, bytes);
    return address;
  }

  void run(Sequence& sequence, std::span<const Launch> launches, Stream stream = nullptr) {
    EXPECT_TRUE(queue_->begin(stream));
    sequence.run(launches, stream);
    queue_->end(stream);
  }

  std::shared_ptr<Backend> backend_;
  std::vector<Memory> memory_;
  std::unique_ptr<Queue> queue_;
};

// Three kernels, from the caller's input through two temporaries to the caller's output.
class Chain : public WithGpu {
 protected:
  void SetUp() override {
    WithGpu::SetUp();
    if (IsSkipped()) return;
    const Gpu gpu = describe_device(0).gpu;
    const int cluster = gpu.arch >= 90 ? 2 : 1;
    single_.emplace(gpu, 1);
    clustered_.emplace(gpu, cluster);
    added_ = 2 + cluster;
    void* first = filled(0);
    void* second = filled(0);
    launches_ = {{&*single_, {nullptr, first}, nullptr, true},
                 {&*single_, {first, second}},
                 {&*clustered_, {second, nullptr}, nullptr, true}};
    sequence_ = queue_->prepare(launches_, {});
  }

  void* filled(int value) { return upload(std::vector<int>(kCount, value).data(), kCount * sizeof(int)); }

  std::vector<int> read(const void* address) {
    std::vector<int> values(kCount);
    backend_->download(values.data(), address, kCount * sizeof(int));
    return values;
  }

  void point_at(void* input, void* output) {
    launches_.front().slots[0] = input;
    launches_.back().slots[1] = output;
  }

  // Every call is enqueued before any is waited for.
  void check_calls(const std::vector<Stream>& streams) {
    std::vector<std::pair<void*, void*>> calls;
    for (int i = 0; i < 12; ++i) calls.emplace_back(filled(100 * i), filled(-1));
    for (size_t i = 0; i < calls.size(); ++i) {
      point_at(calls[i].first, calls[i].second);
      run(*sequence_, launches_, streams[i % streams.size()]);
    }
    for (Stream stream : streams) backend_->synchronize(stream);
    for (size_t i = 0; i < calls.size(); ++i)
      EXPECT_THAT(read(calls[i].second), Each(100 * i + added_)) << "call " << i;
  }

  std::optional<AddKernel> single_, clustered_;
  int added_ = 0;
  std::vector<Launch> launches_;
  std::unique_ptr<Sequence> sequence_;
};

TEST_F(Chain, FollowsTheCallersPointers) { check_calls({nullptr}); }

TEST_F(Chain, RunsWithoutOverlapToo) {
  const std::string before = environment_variable("CUPOLA_NO_PDL").value_or("");
  set_environment_variable("CUPOLA_NO_PDL", "1");
  EXPECT_FALSE(launch_settings(describe_device(0).gpu, nullptr).overlap);
  sequence_ = queue_->prepare(launches_, {});
  set_environment_variable("CUPOLA_NO_PDL", before);
  check_calls({nullptr});
}

TEST_F(Chain, OrdersCallsOnDifferentStreams) {
  const Owned<CUstream> first = make_stream(primary_context(0));
  const Owned<CUstream> second = make_stream(primary_context(0));
  check_calls({first.get(), second.get(), nullptr});
}

TEST_F(Chain, LeavesTheThreadsContextAlone) {
  check_calls({nullptr});
  CUcontext current = nullptr;
  CUPOLA_CU(cuCtxGetCurrent, &current);
  EXPECT_EQ(current, nullptr);
}

TEST_F(Chain, JoinsTheCallersCapture) {
  check_calls({nullptr});
  const ContextScope scope(primary_context(0));
  const Owned<CUstream> stream = make_stream(primary_context(0));
  void* output = filled(-1);
  point_at(filled(7), output);

  CUPOLA_CU(cuStreamBeginCapture, stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  const std::unique_ptr<Queue> made_inside = backend_->make_queue();
  const Memory allocated_inside = backend_->allocate(1024);
  EXPECT_FALSE(queue_->begin(stream.get()));
  sequence_->run(launches_, stream.get());
  queue_->end(stream.get());
  CUgraph graph = nullptr;
  CUPOLA_CU(cuStreamEndCapture, stream.get(), &graph);
  EXPECT_THAT(read(output), Each(-1));

  CUgraphExec executable = nullptr;
  CUPOLA_CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  CUPOLA_CU(cuGraphLaunch, executable, stream.get());
  backend_->synchronize(stream.get());
  EXPECT_THAT(read(output), Each(7 + added_));
  CUPOLA_CU(cuGraphExecDestroy, executable);
  CUPOLA_CU(cuGraphDestroy, graph);
}

TEST_F(Chain, ReportsAnIndexErrorOnce) {
  for (const int value : {1, -1, 1, -1}) {
    point_at(filled(value), filled(0));
    run(*sequence_, launches_);
    backend_->synchronize(nullptr);
    EXPECT_EQ(queue_->take_index_error(), value < 0);
    EXPECT_FALSE(queue_->take_index_error());
  }
}

TEST_F(Chain, CanBeTimed) {
  void* output = filled(0);
  point_at(filled(5), output);
  EXPECT_GT(backend_->time(launches_, {}), 0);
  EXPECT_THAT(read(output), Each(5 + added_));
}

using Copy = WithGpu;

TEST_F(Copy, MovesAnyLayout) {
  struct Layout {
    std::vector<int64_t> shape, from, to;
  };
  std::vector<uint8_t> source(1 << 14);
  std::ranges::generate(source, std::minstd_rand());
  auto* from = static_cast<uint8_t*>(upload(source.data(), source.size()));
  for (const Layout& layout : std::vector<Layout>{{{4, 6, 8}, {48, 8, 1}, {48, 8, 1}},
                                                  {{4, 6, 8}, {1, 32, 4}, {48, 8, 1}},
                                                  {{4, 6, 8}, {0, 16, 1}, {48, 8, 1}},
                                                  {{3, 5, 7}, {35, 7, 1}, {2, 6, 31}},
                                                  {{1, 1, 1}, {0, 0, 0}, {0, 0, 0}},
                                                  {{4, 0, 8}, {0, 8, 1}, {0, 8, 1}}}) {
    for (const int64_t element : {1, 2, 4, 8}) {
      for (const int64_t offset : {int64_t{0}, element}) {
        std::vector<uint8_t> expected(source.size());
        void* to = upload(expected.data(), expected.size());
        const std::vector<int64_t>& shape = layout.shape;
        for (int64_t i = 0; i < shape[0] * shape[1] * shape[2]; ++i) {
          const std::array at = {i / shape[2] / shape[1], i / shape[2] % shape[1], i % shape[2]};
          const auto byte = [&](const auto& strides) {
            return element * std::inner_product(at.begin(), at.end(), strides.begin(), int64_t{0});
          };
          std::copy_n(&source[offset + byte(layout.from)], element, &expected[byte(layout.to)]);
        }
        backend_->copy({to, layout.to}, {from + offset, layout.from}, shape, element, nullptr);
        backend_->synchronize(nullptr);
        std::vector<uint8_t> actual(expected.size());
        backend_->download(actual.data(), to, actual.size());
        EXPECT_TRUE(actual == expected) << ::testing::PrintToString(layout.from) << " x " << element << " + " << offset;
      }
    }
  }
}

// Library tactics as an engine runs them: in a graph, and in the middle of a model as well as at its edge.
class Library : public WithGpu, public ::testing::WithParamInterface<DType> {
 protected:
  Value input(Shape shape) { return builder_.input(fmt::format("x{}", graph_.size()), GetParam(), std::move(shape)); }
  static Value relu(Value x) { return apply(Op::Max, {x, fill_like(x, 0.0)}); }

  // With `nan`, the first element of the first input is one.
  void check(Value result, std::string_view library, bool nan = false) {
    for (const Finding& finding : diagnose()) {
      if (finding.name == library && !finding.usable) GTEST_SKIP() << finding.problem;
    }
    if (GetParam() == DType::BF16 && describe_device(0).gpu.arch < 80) GTEST_SKIP() << "the GPU has no bfloat16";
    builder_.output("y", result);
    const Schedule schedule = fuse(graph_);
    // Attention is followed by a copy to the output.
    ASSERT_EQ(schedule.steps.size(), result.node().prim == Prim::Attention ? 2 : 1);
    Group group = schedule.steps[0].group;
    Launch launch;
    for (size_t slot = 0; slot < group.slots.size(); ++slot) {
      const Tensor values = random_values(group.slots[slot].count.constant());
      if (nan && slot == operands_of(group.core)[0]->slot) values.set(0, std::nan(""));
      launch.slots.push_back(upload(values.data.get(), values.bytes()));
    }
    for (const bool external : {false, true}) {
      for (Slot& slot : group.slots) slot.external = launch.external = external;
      check_tactics(group, launch);
    }
  }

 private:
  Tensor random_values(int64_t count) {
    const Tensor values = Tensor::allocate(GetParam(), {count});
    for (int64_t i = 0; i < count; ++i) values.set(i, std::uniform_real_distribution(-1.0, 1.0)(random_));
    return values;
  }

  void check_tactics(const Group& group, const Launch& launch) {
    const std::vector<Tactic> tactics = backend_->tactics(group, {});
    const Tensor expected = result_of(*tactics[0].build(), group, launch);
    std::string built;
    for (const Tactic& tactic : tactics) {
      if (!tactic.name.starts_with("cublaslt") && !tactic.name.starts_with("cudnn")) continue;
      const std::shared_ptr<const Kernel> kernel = tactic.build();
      if (!kernel) continue;
      built += " " + tactic.name;
      const Tensor actual = result_of(*kernel, group, launch);
      double error = 0;
      double norm = 0;
      int64_t nan_mismatches = 0;
      for (int64_t i = 0; i < expected.count(); ++i) {
        const double want = as_double(expected.at(i));
        const double got = as_double(actual.at(i));
        nan_mismatches += std::isnan(want) != std::isnan(got) ? 1 : 0;
        if (std::isnan(want) || std::isnan(got)) continue;
        error += (want - got) * (want - got);
        norm += want * want;
      }
      const double bound = GetParam() == DType::F32 ? 1e-5 : (GetParam() == DType::F16 ? 2e-3 : 1.6e-2);
      EXPECT_EQ(nan_mismatches, 0) << tactic.name;
      EXPECT_LT(std::sqrt(error / norm), bound) << tactic.name;
    }
    EXPECT_NE(built, "");
    fmt::print("{}, {}:{}\n", describe(group), launch.external ? "at the edge" : "inside", built);
  }

  // Of the third run, which writes to a new address where the slots are external.
  Tensor result_of(const Kernel& kernel, const Group& group, Launch launch) {
    const size_t written = std::ranges::find_if(group.slots, &Slot::written) - group.slots.begin();
    const Memory workspace = backend_->allocate(kernel.workspace_bytes({}));
    launch.kernel = &kernel;
    launch.workspace = workspace.get();
    const std::unique_ptr<Sequence> sequence = queue_->prepare({&launch, 1}, {});
    const Tensor result = Tensor::allocate(GetParam(), {group.slots[written].count.constant()});
    std::fill_n(result.data.get(), result.bytes(), std::byte{0xff});  // NaN, in case the old contents are read
    for (int call = 0; call < 3; ++call) {
      if (launch.external) launch.slots[written] = upload(result.data.get(), result.bytes());
      backend_->upload(launch.slots[written], result.data.get(), result.bytes());
      run(*sequence, {&launch, 1});
      backend_->synchronize(nullptr);
    }
    backend_->download(result.data.get(), launch.slots[written], result.bytes());
    return result;
  }

  Graph graph_;
  Builder builder_{graph_};
  std::minstd_rand random_;
};

TEST_P(Library, MatMulWithBiasResidualAndReluKeepsNan) {
  const Value product = matmul(input({1, 96, 128}), input({1, 64, 128}));
  check(relu(product + input({64}) + input({1, 96, 64})), "cuBLASLt", true);
}

TEST_P(Library, BatchedMatMulOfTransposedOperands) {
  check(matmul(permute(input({3, 40, 56}), {0, 2, 1}), permute(input({3, 40, 24}), {0, 2, 1})) + input({24}),
        "cuBLASLt");
}

TEST_P(Library, ConvWithBiasAndReluKeepsNan) {
  const Value product = conv(input({2, 14, 14, 32}), input({64, 3, 3, 32}), {{1, 1}, {1, 1}, {1, 1}, {1, 1}});
  check(relu(product + input({64})), "cuDNN", true);
}

TEST_P(Library, StridedConvWithBiasAndResidual) {
  const Value product = conv(input({1, 14, 14, 64}), input({32, 1, 1, 64}), {{2, 2}, {1, 1}, {0, 0}, {0, 0}});
  check(product + input({32}) + input({1, 7, 7, 32}), "cuDNN");
}

class HalfLibrary : public Library {
 protected:
  void check_attention(bool causal) {
    if (describe_device(0).gpu.arch < 80) GTEST_SKIP() << "cuDNN has no attention for this GPU";
    const Value packed = input({2, 520, 16, 64});
    check(attention(slice(packed, 2, 0, 8), slice(packed, 2, 8, 4), slice(packed, 2, 12, 4), {}, {0.5, causal}),
          "cuDNN");
  }
};

TEST_P(HalfLibrary, Attention) { check_attention(false); }
TEST_P(HalfLibrary, CausalAttention) { check_attention(true); }

std::string dtype_name(const ::testing::TestParamInfo<DType>& info) { return std::string(name_of(info.param)); }
INSTANTIATE_TEST_SUITE_P(, Library, ::testing::Values(DType::F32, DType::F16, DType::BF16), dtype_name);
INSTANTIATE_TEST_SUITE_P(, HalfLibrary, ::testing::Values(DType::F16, DType::BF16), dtype_name);

}  // namespace
}  // namespace cupola::cuda
