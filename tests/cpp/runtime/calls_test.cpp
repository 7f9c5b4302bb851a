#include <atomic>
#include <cmath>
#include <cstring>
#include <random>
#include <set>
#include <thread>

#include "runtime/fixtures.hpp"

namespace cupola::test {
namespace {

using testing::ElementsAre;
constexpr ErrorKind kWrong = ErrorKind::InvalidArgument;

// The CPU, posing as a device whose calls return early, whose streams can be captured and whose memory can run out.
class PosingBackend : public Backend {
 public:
  static inline char captured_stream = 0;
  size_t largest_allocation = SIZE_MAX;
  int allocations = 0, queues = 0, prepared = 0, waits = 0;

  std::string name() const override { return "posing"; }
  std::string fingerprint() const override { return "posing"; }
  Target target() const override { return {}; }
  bool is_asynchronous() const override { return true; }
  std::vector<Tactic> tactics(const Group& group, Sizes hints) override { return cpu_.tactics(group, hints); }
  std::unique_ptr<Queue> make_queue() override { return std::make_unique<PosingQueue>(*this); }
  double time(std::span<const Launch> launches, Sizes sizes) override { return cpu_.time(launches, sizes); }
  Memory allocate(size_t bytes) override {
    if (bytes > largest_allocation) fail(ErrorKind::OutOfMemory, "no room");
    ++allocations;
    return cpu_.allocate(bytes);
  }
  void upload(void* to, const void* from, size_t bytes) override { cpu_.upload(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { cpu_.download(to, from, bytes); }
  void copy(StridedMemory to, StridedMemory from, std::span<const int64_t> shape, size_t bytes,
            Stream stream) override {
    cpu_.copy(to, from, shape, bytes, stream);
  }
  void synchronize(Stream stream) override {
    EXPECT_NE(stream, &captured_stream);
    ++waits;
  }
  std::vector<uint64_t> hash_pieces(std::span<const Bytes> pieces, Stream stream,
                                    const std::function<void()>& meanwhile) override {
    return cpu_.hash_pieces(pieces, stream, meanwhile);
  }

  Engine engine(Blueprint blueprint) {
    Settings settings = cpu_settings();
    settings.set("optimization_level", "0");
    return {std::move(blueprint), settings, {}, kHost, *this};
  }

 private:
  class PosingQueue : public Queue {
   public:
    explicit PosingQueue(PosingBackend& backend) : backend_(backend), inner_(backend.cpu_.make_queue()) {
      ++backend.queues;
    }
    bool begin(Stream stream) override {
      EXPECT_FALSE(std::exchange(open_, true));
      EXPECT_FALSE(std::exchange(captured_, stream == &captured_stream));
      return !captured_;
    }
    void end(Stream /*stream*/) override { EXPECT_TRUE(std::exchange(open_, false)); }
    std::unique_ptr<Sequence> prepare(std::span<const Launch> launches, Sizes sizes) override {
      ++backend_.prepared;
      return inner_->prepare(launches, sizes);
    }
    bool take_index_error() override { return inner_->take_index_error(); }

   private:
    PosingBackend& backend_;
    std::unique_ptr<Queue> inner_;
    bool open_ = false, captured_ = false;
  };

  Backend& cpu_ = backend_for(kHost);
};

// y = x + its running sum along the rows' 3 columns, which needs a temporary.
void running_sum(Builder& b) {
  const Value x = b.input("x", DType::F32, {b.symbol({"batch", 0, 1000, 2}), 3});
  b.output("y", scan(Op::Add, x, 1) + x);
}

void doubles_in_place(Builder& b) {
  const Value x = b.input("x", DType::F32, {2}), other = b.input("other", DType::F32, {2});
  b.output("y", x + other);
  b.graph().updates.push_back({0, (x + x).id});
}

void counter(Builder& b) {
  const Value step = b.input("step", DType::F32, {2}), total = b.input("total", DType::F32, {2});
  b.graph().inputs[1].initial_state = Array({2}, 10.0F).memory;
  b.output("before", total);
  b.graph().updates.push_back({1, (total + step).id});
}

auto look_up(DType result) {
  return [result](Builder& b) {
    const Value ids = b.input("ids", DType::I64, {2}), table = b.constant(Array({4}, 5.0F).memory);
    b.set_module("embed");
    b.output("y", cast(gather(table, {2}, {Expr::value(0, 4)}, {ids}), result));
  };
}

TEST(Inputs, TheyMayStartAtAnyByte) {
  const Engine engine(blueprint_of(running_sum), cpu_settings());
  Array x({2, 3}), y({2, 3});
  constexpr size_t kBytes = 6 * sizeof(float);
  for (const size_t offset : {1, 2, 4, 8}) {
    std::vector<std::byte> in(offset + kBytes), out(offset + kBytes);
    TensorRef input = x.ref(), output = y.ref();
    std::memcpy(&in[offset], std::exchange(input.data, in.data()), kBytes);
    output.data = out.data();
    input.byte_offset = output.byte_offset = offset;
    call(engine, {input}, {output});
    std::memcpy(y.ref().data, &out[offset], kBytes);
    EXPECT_THAT(y.values(), ElementsAre(0, 2, 5, 6, 11, 17)) << offset;
  }
}

TEST(Inputs, WrongOnesAreNamedAndTheNextCallWorks) {
  const Engine engine(blueprint_of(running_sum), cpu_settings());
  Array x({2, 3}), y({2, 3});
  const auto expect_refused = [&](TensorRef input, const std::string& message) {
    EXPECT_THAT([&] { call(engine, {input}, {y.ref()}); }, FailsWith(kWrong, message));
  };
  TensorRef elsewhere = x.ref(), null = x.ref();
  elsewhere.device = {CUPOLA_DEVICE_CUDA, 1};
  null.data = nullptr;
  expect_refused(Array({2, 4}).ref(), "input 'x': expected shape [batch, 3], got [2, 4]");
  expect_refused(Array({6}).ref(), "got [6]: its rank must be 2, not 1");
  expect_refused(Array({1001, 3}).ref(), "batch must be in the range 0 to 1000, not 1001");
  expect_refused(Array<int64_t>({2, 3}).ref(), "'x': expected dtype float32, got int64");
  expect_refused(elsewhere, "input 'x': expected device cpu, got cuda:1");
  expect_refused(null, "input 'x': its data pointer is null");
  expect_refused(Array({1, 3}).ref(), "output 'y': expected shape [batch, 3], got [2, 3]");
  EXPECT_THAT([&] { call(engine, {}, {y.ref()}); }, FailsWith(kWrong, "expected 1 input (x), got 0"));
  call(engine, {x.ref()}, {y.ref()});
  EXPECT_THAT(y.values(), ElementsAre(0, 2, 5, 6, 11, 17));
}

TEST(Inputs, SizesAreSharedDerivedAndGuarded) {
  const Engine engine(blueprint_of([](Builder& b) {
                        const Expr n = b.symbol({"n", 1, 100, 2});
                        const Value a = b.input("a", DType::F32, {n * 2 + 1}), c = b.input("c", DType::F32, {n * 3});
                        b.output("y", concat(std::vector{a, c}, 0));
                        b.graph().guards.push_back({mod(n, 2), "n is even"});
                      }),
                      cpu_settings());
  const auto sized = [&](int64_t a, int64_t c) {
    return [&, a, c] { return engine.signature().check_inputs(std::vector{Array({a}).ref(), Array({c}).ref()})[0]; };
  };
  EXPECT_EQ(sized(9, 12)(), 4);
  EXPECT_THAT(sized(8, 12), FailsWith(kWrong, "no whole n gives axis 0"));
  EXPECT_THAT(sized(9, 6), FailsWith(kWrong, "axis 0 must be 12, since n is 4 from axis 0 of input 'a'"));
  EXPECT_THAT(sized(7, 9), FailsWith(kWrong, "n is even, which does not hold, since n is 3"));
}

TEST(Inputs, ASizeWhoseBytesOverflowIsRefused) {
  const Engine engine(blueprint_of([](Builder& b) {
                        const Expr n = b.symbol({"n", 0, kUnbounded, 2});
                        b.output("y", reduce(Op::Add, b.input("x", DType::F32, {n, 4}), {0}));
                      }),
                      cpu_settings());
  Array x = Array({4}).view({int64_t{1} << 60, 4}, {0, 1}), y({1, 4});
  EXPECT_THAT([&] { call(engine, {x.ref()}, {y.ref()}); }, FailsWith(kWrong, "too large"));
}

TEST(Layouts, EveryViewGivesTheValuesOfItsDenseCopy) {
  const Engine engine(blueprint_of(running_sum), cpu_settings());
  const Array base({32});
  for (Array x : {base.view({2, 3}, {1, 2}), base.view({2, 3}, {12, 2}), base.view({2, 3}, {0, 1}),
                  base.view({2, 3}, {3, 1}, 1), base.view({2, 3}, {-3, -1}, 9)}) {
    Array dense({2, 3}), expected({2, 3}), y({2, 3});
    for (int i = 0; i < 6; ++i) dense.data[i] = x.data[x.offset + i / 3 * x.strides[0] + i % 3 * x.strides[1]];
    call(engine, {dense.ref()}, {expected.ref()});
    call(engine, {x.ref()}, {y.ref()});
    EXPECT_EQ(y.values(), expected.values());
  }
}

TEST(Layouts, AnInputThatPrefersAnotherOrderTakesRowMajorToo) {
  const Engine engine(blueprint_of([](Builder& b) {
                        b.output("y", -b.input("x", DType::F32, {2, 3}, {1, 0}));
                      }),
                      cpu_settings());
  Array x({2, 3}), y({2, 3});
  call(engine, {x.view({2, 3}, {1, 2}).ref()}, {y.ref()});
  EXPECT_THAT(y.values(), ElementsAre(0, -2, -4, -1, -3, -5));
  call(engine, {x.ref()}, {y.ref()});
  EXPECT_THAT(y.values(), ElementsAre(0, -1, -2, -3, -4, -5));
}

TEST(Layouts, AnOutputMayBeStridedOrLieOnAnInput) {
  const Engine engine(blueprint_of([](Builder& b) {
                        b.output("y", permute(b.input("x", DType::F32, {2, 2}), {1, 0}));
                      }),
                      cpu_settings());
  Array x({2, 2}), wide({8}, 10.0F);
  call(engine, {x.ref()}, {wide.view({2, 2}, {4, 2}, 1).ref()});
  EXPECT_THAT(wide.values(), ElementsAre(10, 0, 12, 2, 14, 1, 16, 3));
  call(engine, {x.ref()}, {x.ref()});
  EXPECT_THAT(x.values(), ElementsAre(0, 2, 1, 3));
}

TEST(Layouts, EmptyTensorsNeedNoMemory) {
  const Engine engine(blueprint_of([](Builder& b) {
                        b.output("y", reduce(Op::Add, b.input("x", DType::F32, {b.symbol({"n", 0, 9, 2})}), {0}));
                      }),
                      cpu_settings());
  Array x({0}), y({1}, 7.0F);
  x.data = nullptr;
  call(engine, {x.ref()}, {y.ref()});
  EXPECT_THAT(y.values(), ElementsAre(0));
}

TEST(Mutation, AWriteReachesAStridedInputAndNothingBetween) {
  const Engine engine(blueprint_of(doubles_in_place), cpu_settings());
  Array both({4}, 1.0F), y({2});
  call(engine, {both.view({2}, {2}).ref(), both.view({2}, {2}, 1).ref()}, {y.ref()});
  EXPECT_THAT(y.values(), ElementsAre(3, 7));
  EXPECT_THAT(both.values(), ElementsAre(2, 2, 6, 4));
}

TEST(Mutation, AWrittenInputSharesNoMemory) {
  const Engine engine(blueprint_of(doubles_in_place), cpu_settings());
  Array x({2}), other({2}), y({2});
  EXPECT_THAT(
      [&] {
        call(engine, {x.ref(), x.ref()}, {y.ref()});
      },
      FailsWith(kWrong, "input 'x' and input 'other' share memory"));
  EXPECT_THAT(
      [&] {
        call(engine, {x.ref(), other.ref()}, {x.ref()});
      },
      FailsWith(kWrong, "input 'x' and output 'y' share memory"));
  EXPECT_THAT(
      [&] {
        call(engine, {x.view({2}, {0}).ref(), other.ref()}, {y.ref()});
      },
      FailsWith(kWrong, "share one address"));
}

TEST(Mutation, SharedMemoryIsFoundExactly) {
  std::mt19937 random(1);
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  };
  const Array base({200});
  for (int round = 0; round < 2000; ++round) {
    std::vector<Array<float>> views;
    std::set<int64_t> first;
    bool shared = false;
    for (int which = 0; which < 2; ++which) {
      const auto& view = views.emplace_back(
          base.view({between(1, 4), between(1, 4)}, {between(-9, 9), between(-9, 9)}, between(90, 110)));
      for (int64_t i = 0; i < view.shape[0] * view.shape[1]; ++i) {
        const int64_t at = view.offset + i / view.shape[1] * view.strides[0] + i % view.shape[1] * view.strides[1];
        if (which == 0) first.insert(at);
        shared |= which == 1 && first.contains(at);
      }
    }
    ASSERT_EQ(may_share_memory(views[0].ref(), views[1].ref()), shared) << round;
  }
}

TEST(State, LastsBetweenCallsOfManyThreadsUntilReset) {
  const Engine engine(blueprint_of(counter), cpu_settings());
  const auto add = [&] {
    Array step({2}, 1.0F), before({2});
    call(engine, {step.ref()}, {before.ref()});
    return before.values();
  };
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&] {
        for (int j = 0; j < 500; ++j) add();
      });
    }
  }
  EXPECT_THAT(add(), ElementsAre(2010, 4011));
  engine.runner().reset_state();
  EXPECT_THAT(add(), ElementsAre(10, 11));
}

TEST(Threads, ShareAnEngineAtDifferentSizes) {
  constexpr int kThreads = 8, kCallsEach = 12500;
  const Engine engine(blueprint_of(running_sum), cpu_settings());
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> threads;
    for (int id = 0; id < kThreads; ++id) {
      threads.emplace_back([&, id] {
        for (int i = 0; i < kCallsEach; ++i) {
          const int64_t rows = (i + id) % 23;
          Array x({rows, 3}, static_cast<float>(id * 1000 + i)), y({rows, 3});
          call(engine, {x.ref()}, {y.ref()});
          for (int at = 0; at < rows * 3; ++at) {
            if (y.data[at] != std::accumulate(x.data + at / 3 * 3, x.data + at + 1, x.data[at])) ++wrong;
          }
        }
      });
    }
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_LE(engine.runner().usage().contexts, kThreads);
}

TEST(Indices, TheCpuRaisesAtOnce) {
  const Engine engine(blueprint_of(look_up(DType::F32)), cpu_settings());
  Array y({2});
  EXPECT_THAT([&] { call(engine, {Array<int64_t>({2}, 3).ref()}, {y.ref()}); },
              FailsWith(ErrorKind::IndexOutOfRange, "index out of range in 'embed'"));
  call(engine, {Array<int64_t>({2}, 2).ref()}, {y.ref()});
  EXPECT_THAT(y.values(), ElementsAre(7, 8));
}

TEST(Indices, ADeviceRaisesOnceAtTheNextCallOrSynchronise) {
  PosingBackend device;
  const Engine engine = device.engine(blueprint_of(look_up(DType::F32)));
  Array y({2});
  const auto starting_at = [&](int64_t id) { call(engine, {Array<int64_t>({2}, id).ref()}, {y.ref()}); };
  starting_at(3);
  EXPECT_TRUE(std::isnan(y.data[1]));
  EXPECT_EQ(device.waits, 0);
  EXPECT_THAT([&] { starting_at(0); }, FailsWith(ErrorKind::IndexOutOfRange, "earlier call"));
  starting_at(3);
  EXPECT_THAT([&] { engine.runner().synchronize(nullptr); }, FailsWith(ErrorKind::IndexOutOfRange, "earlier call"));
  starting_at(0);
  engine.runner().synchronize(nullptr);
  EXPECT_THAT(y.values(), ElementsAre(5, 6));
}

TEST(Indices, ADeviceWaitsWhereIntegersCouldBeWrongUnlessItIsCaptured) {
  PosingBackend device;
  const Engine engine = device.engine(blueprint_of(look_up(DType::I64)));
  Array<int64_t> ids({2}, 3), y({2});
  EXPECT_THAT([&] { call(engine, {ids.ref()}, {y.ref()}); }, FailsWith(ErrorKind::IndexOutOfRange, "out of range"));
  call(engine, {ids.ref()}, {y.ref()}, &PosingBackend::captured_stream);
  EXPECT_THAT([&] { engine.runner().synchronize(nullptr); }, FailsWith(ErrorKind::IndexOutOfRange, "earlier call"));
}

class Contexts : public testing::Test {
 protected:
  std::vector<float> run_rows(int64_t rows, Stream stream = nullptr) {
    Array x({rows, 3}), y({rows, 3});
    call(engine_, {x.ref()}, {y.ref()}, stream);
    return y.values();
  }

  PosingBackend device_;
  Engine engine_ = device_.engine(blueprint_of(running_sum));
};

TEST_F(Contexts, KnownSizesPrepareAndAllocateNothing) {
  for (const int rows : {9, 2, 5}) run_rows(rows);
  const auto before = std::pair(device_.prepared, device_.allocations);
  for (const int rows : {2, 9, 5, 5, 2}) run_rows(rows);
  EXPECT_EQ(std::pair(device_.prepared, device_.allocations), before);
}

TEST_F(Contexts, OnlyRecentSizesAreKept) {
  run_rows(1000);
  for (int rows = 1; rows <= Context::kMostPreparedSizes; ++rows) run_rows(rows);
  const int before = device_.prepared;
  run_rows(1);
  EXPECT_EQ(device_.prepared, before);
  run_rows(1000);
  EXPECT_EQ(device_.prepared, before + 1);
}

TEST_F(Contexts, ACallWorksAfterMemoryRanOut) {
  run_rows(1);
  device_.largest_allocation = 4096;
  EXPECT_THAT([&] { run_rows(1000); }, FailsWith(ErrorKind::OutOfMemory, "no room"));
  EXPECT_THAT(run_rows(1), ElementsAre(0, 2, 5));
}

TEST_F(Contexts, AFewStreamsGetOneEach) {
  std::vector<char> streams(50);
  for (char& stream : streams) EXPECT_THAT(run_rows(1, &stream), ElementsAre(0, 2, 5));
  EXPECT_EQ(engine_.runner().usage().contexts, 4);
}

TEST_F(Contexts, ACapturedOneIsKeptAndNeverLentAgain) {
  std::vector<char> streams(4);
  for (char& stream : streams) run_rows(1, &stream);
  for (const int rows : {500, 500}) run_rows(rows, &PosingBackend::captured_stream);
  for (char& stream : streams) run_rows(1, &stream);
  EXPECT_EQ(engine_.runner().usage().contexts, 6);
}

TEST(State, OneQueueOrdersTheCallsOfEveryStream) {
  PosingBackend device;
  const Engine engine = device.engine(blueprint_of(counter));
  std::vector<char> streams(3);
  for (char& stream : streams) call(engine, {Array({2}).ref()}, {Array({2}).ref()}, &stream);
  EXPECT_EQ(device.queues, engine.runner().usage().contexts + 1);
}

}  // namespace
}  // namespace cupola::test
