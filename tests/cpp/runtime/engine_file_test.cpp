#include <cstring>
#include <limits>

#include "platform/cache.hpp"
#include "runtime/fixtures.hpp"
#include "temporary_folder.hpp"

namespace cupola::test {
namespace {

using testing::ElementsAre;
constexpr ErrorKind kBad = ErrorKind::BadFile;

void every_primitive(Builder& b) {
  const Expr n = b.symbol({"n", 1, 64, 4});
  b.set_module("block.\"0\"\n");
  const Value x = b.input("x", DType::F32, {n, 4, 4, 2}, {0, 3, 1, 2}), ids = b.input("ids", DType::I64, {3});
  const Value total = b.input("total", DType::F32, {3});
  b.graph().inputs[2].initial_state = Array({3}, 1.0F).memory;
  b.graph().guards.push_back({mod(n, 2), "n is even"});

  const Value image = conv(x, b.constant(Array({2, 3, 3, 2}).memory, "conv.weight"), {{1, 1}, {1, 1}, {1, 1}, {1, 1}});
  const Value flat = reshape(attention(image, image, image, {}, {0.001, true}), {1, n * 4, 8});
  const Value product = matmul(flat, b.constant(Array({1, 3, 8}).memory, "fc.weight"));
  const Value row = reshape(reduce(Op::Max, product, {1}), {3});
  const Value picked = gather(scan(Op::Add, row, 0), {3}, {Expr::value(0, 3)}, {ids});
  const Value spread = scatter(total, picked, {Expr::value(0, 3)}, {argsort(row, 0, true)}, Op::Add);
  const Value positions = cast(b.index({3}, min(Expr::axis(0, 3) * 2, floor_div(n, 3))), DType::F32);
  const Value lowest = b.fill(DType::F32, {1}, -std::numeric_limits<double>::infinity());
  b.output("y", concat(std::vector{spread + positions, lowest}, 0));
  b.output("large", b.fill(DType::I64, {1}, (int64_t{1} << 53) + 63));
  b.graph().updates.push_back({2, spread.id});
}

std::string bytes_of(const Blueprint& blueprint) {
  std::string bytes;
  write_engine_file(blueprint, [&](std::string_view piece) { bytes += piece; });
  return bytes;
}

Blueprint read_bytes(const std::string& bytes) {
  const MappedFile file{Tensor::allocate(DType::U8, {std::ssize(bytes)}).data, bytes.size()};
  std::memcpy(file.data.get(), bytes.data(), bytes.size());
  return read_engine_file(file, "the file");
}

std::vector<float> result_of(const Engine& engine) {
  Array x({6, 4, 4, 2}, -90.0F), y({4});
  Array<int64_t> ids({3}), large({1});
  call(engine, {x.ref(), ids.ref()}, {y.ref(), large.ref()});
  EXPECT_THAT(large.values(), ElementsAre((int64_t{1} << 53) + 63));
  return y.values();
}

// Edits the manifest without changing its length, and seals the header again as docs/engine-file.md describes.
std::string resealed(std::string bytes, std::string_view from, std::string_view to) {
  bytes.replace(bytes.find(from), to.size(), to);
  uint64_t length = 0;
  std::memcpy(&length, bytes.data() + 24, sizeof(length));
  return bytes.replace(32, 32, hash_text(bytes.substr(0, 32) + hash_text(bytes.substr(64, length))));
}

TEST(EngineFile, KeepsEveryPrimitiveExactly) {
  Blueprint original = blueprint_of(every_primitive);
  original.metadata = std::string("any\0\xff bytes", 11);
  original.plans["another device"] = {{{"group", "tactic"}}, {{"group", 1e-6}}, {{"kernel", "code"}}};
  const Blueprint loaded = read_bytes(bytes_of(original));
  EXPECT_EQ(to_string(loaded.graph), to_string(original.graph));
  EXPECT_EQ(loaded.metadata, original.metadata);
  EXPECT_EQ(loaded.plans.at("another device").binaries.at(0).image, "code");
  EXPECT_EQ(bytes_of(loaded), bytes_of(original));
}

TEST(EngineFile, ALoadedEngineTunesNothingAndGivesTheSameBits) {
  const TemporaryFolder folder;
  Blueprint blueprint = blueprint_of(every_primitive);
  blueprint.plans["another device"] = {};
  const Engine engine(blueprint, cpu_settings());
  engine.save(folder / "a.cupola");
  const auto never_tuning = [](std::string_view phase, int, int) { EXPECT_NE(phase, "tuning kernels"); };
  const Engine loaded(read_engine_file(map_file(folder / "a.cupola"), "a"), cpu_settings(), never_tuning);
  EXPECT_EQ(loaded.plan().choices(), engine.plan().choices());
  EXPECT_EQ(loaded.blueprint().plans.size(), 2);
  for (int round = 0; round < 2; ++round) EXPECT_EQ(result_of(loaded), result_of(engine));

  // Saving over the file that it is mapped from must not disturb it.
  const std::string before = read_text(folder / "a.cupola");
  loaded.save(folder / "a.cupola");
  loaded.save(folder / "a.cupola");
  EXPECT_EQ(read_text(folder / "a.cupola"), before);
}

// The fixture holds every_primitive. It must never be made again: it stands for the files that users have.
TEST(EngineFile, Version1StillLoads) {
  const MappedFile file = map_file(path_from_utf8(FIXTURE_FOLDER) / "version1.cupola");
  const Engine kept(read_engine_file(file, "the fixture"), cpu_settings());
  const Engine fresh(blueprint_of(every_primitive), cpu_settings());
  EXPECT_THAT(result_of(kept), testing::Pointwise(testing::FloatEq(), result_of(fresh)));
}

TEST(EngineFile, AVersion1PlanThatNoLongerMatchesIsMadeAgain) {
  const Engine fresh(blueprint_of(every_primitive), cpu_settings());
  Blueprint old = fresh.blueprint();
  TunedPlan& plan = old.plans.begin()->second;
  for (auto& [group, tactic] : plan.choices) tactic = "withdrawn";
  plan.binaries.push_back({"an old kernel", "stale code"});
  const Engine loaded(read_bytes(resealed(bytes_of(old), "CUPOLA\n\2", "CUPOLA\n\1")), cpu_settings());
  EXPECT_THAT(loaded.plan().choices(), testing::Each(testing::Pair(testing::_, testing::Ne("withdrawn"))));
  EXPECT_THAT(result_of(loaded), testing::Pointwise(testing::FloatEq(), result_of(fresh)));
}

TEST(EngineFile, HoldsATiedWeightOnceAndUsesItInPlace) {
  const TemporaryFolder folder;
  const Tensor weight = Array({10001}).memory;
  overwrite(folder / "a", bytes_of(blueprint_of([&](Builder& b) {
              b.output("y", b.constant(weight, "first") + b.constant(weight, "second"));
            })));
  const MappedFile file = map_file(folder / "a");
  EXPECT_LT(file.size, weight.bytes() + 2000);
  const Graph graph = read_engine_file(file, "a").graph;
  const std::byte* data = graph[0].as<ConstantAttr>().tensor.data.get();
  EXPECT_EQ(data, graph[1].as<ConstantAttr>().tensor.data.get());
  EXPECT_TRUE(data > file.data.get() && data < file.data.get() + file.size);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % 64, 0);
}

TEST(EngineFile, EveryTruncationAndEveryFlippedByteIsRefused) {
  const std::string whole = bytes_of(blueprint_of(every_primitive));
  for (size_t i = 1; i < whole.size(); ++i) {
    ASSERT_THAT([&] { read_bytes(whole.substr(0, i)); }, FailsWith(kBad, "truncated")) << i;
    std::string flipped = whole;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << i % 8));
    ASSERT_THAT([&] { read_bytes(flipped); }, FailsWith(kBad, "cannot load the file: it ")) << i;
  }
  EXPECT_THAT([&] { read_bytes(whole + "x"); }, FailsWith(kBad, "after its end"));
}

TEST(EngineFile, OtherKindsOfFileAreNamed) {
  std::string newer = bytes_of(blueprint_of(every_primitive));
  EXPECT_EQ(newer[8]++, 2);
  EXPECT_THAT([&] { read_bytes(newer); }, FailsWith(kBad, "format version 3"));
  EXPECT_THAT([] { read_bytes(""); }, FailsWith(kBad, "empty"));
  EXPECT_THAT([] { read_bytes("PK\3\4..."); }, FailsWith(kBad, ".pt2"));
  EXPECT_THAT([] { read_bytes("some text"); }, FailsWith(kBad, "not a Cupola engine"));
}

TEST(EngineFile, AWrongGraphIsRefusedDespiteItsChecksum) {
  const std::string whole = bytes_of(blueprint_of(every_primitive));
  const auto edited = [&](const char* from, const char* to) { return [=] { read_bytes(resealed(whole, from, to)); }; };
  EXPECT_NO_THROW(edited("conv.weight", "conv.w8ight")());
  EXPECT_THAT(edited(R"("groups":1)", R"("groups":7)"), FailsWith(kBad, "invalid conv"));
  EXPECT_THAT(edited("matmul\",", "matmix\","), FailsWith(kBad, "'matmix'"));
  EXPECT_THAT(edited("[2,3,3,2]", "[9,3,3,2]"), FailsWith(kBad, "does not fill its blob"));
  EXPECT_THAT(edited(R"("blob":0)", R"("blob":9)"), FailsWith(kBad, "has no blob"));
  EXPECT_THAT(edited(R"("nodes")", R"("modes")"), FailsWith(kBad, "manifest is not valid"));
}

}  // namespace
}  // namespace cupola::test
