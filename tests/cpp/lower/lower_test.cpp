// What needs no PyTorch. The operators' results are compared with eager's in tests/python.
#include "lower/lower.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "import/exported_program.hpp"
#include "import/size_parser.hpp"
#include "ir/error.hpp"

namespace cupola::aten {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const Expr kSize = Expr::symbol(0, 1, 100);

Expr parse(std::string_view text) {
  return parse_size(text, {[](const std::string&) { return kSize; },
                           [](const std::vector<std::string>& path, int axis) {
                             return path == std::vector<std::string>{"x", "0", "mask"} && axis == 1 ? 7 : kSize;
                           }});
}

TEST(SizeParser, AgreesWithPython) {
  const std::pair<std::string, int64_t (*)(int64_t)> cases[] = {
      {"Add(Mul(Integer(2), Symbol('s0', integer=True)), Integer(-1))", [](int64_t n) { return 2 * n - 1; }},
      {"1 + N * 2 ** 3 // 3 % 5", [](int64_t n) { return 1 + n * 8 / 3 % 5; }},
      {"((-3) + N) // 2", [](int64_t n) { return (n + 1) / 2 - 2; }},
      {"2 <= N <= 9", [](int64_t n) -> int64_t { return n >= 2 && n <= 9; }},
      {"not N == 4 and (N < 3 or N % 2 != 0)", [](int64_t n) -> int64_t { return n < 3 || n % 2 != 0; }},
      {"math.trunc(1.5*torch.sym_float(N)) + math.ceil(N / 3)", [](int64_t n) { return 3 * n / 2 + (n + 2) / 3; }},
      {"max(1, min(N, 5), 2) if N > 1 else 0", [](int64_t n) { return n > 1 ? std::min<int64_t>(n, 5) : 0; }},
      {"L['x'][0].mask.size()[1] - N", [](int64_t n) { return 7 - n; }},
  };
  for (auto [text, expected] : cases) {
    for (size_t at = text.find('N'); at != text.npos; at = text.find('N')) text.replace(at, 1, "L['y'].size()[0]");
    const Expr size = parse(text);
    for (int64_t n = 1; n <= 12; ++n) EXPECT_EQ(evaluate(size, {&n, 1}), expected(n)) << text << " at " << n;
  }
}

TEST(SizeParser, RefusesWhatItCannotHoldExactly) {
  for (const std::string& text : {std::string("math.floor(0.1 * L['y'].size()[0])"), std::string("1 +"),
                                  std::string("math.floor(L['y'].size()[0] / 49 * 49)"), std::string("L['y'][0"),
                                  std::string("exit(1)"), std::string(5000, '(')}) {
    EXPECT_THAT([&] { parse(text); }, ThrowsMessage<Error>(HasSubstr("cannot evaluate"))) << text;
  }
}

TEST(ExportedProgram, MalformedTextIsAnError) {
  for (const char* text : {"", "{", "[]", R"({"graph_module": {}, "schema_version": {"major": 8}})"}) {
    EXPECT_THAT([&] { read_exported_program(text, {}); }, ThrowsMessage<Error>(HasSubstr("malformed"))) << text;
  }
}

Argument ref(const std::string& name) { return {Ref{name}}; }
Argument integer(int64_t value) { return {value}; }

// As TorchScript gives it: arguments by position, and no recorded types.
void append(Program& program, const std::string& result, const std::string& op,
            const std::vector<Argument>& arguments) {
  Node node{result, op, "", {}, {ref(result)}, "block"};
  for (const Argument& argument : arguments) node.arguments.push_back({"", argument});
  program.body.nodes.push_back(node);
  program.outputs = {{Output::Kind::Tensor, "result", ref(result)}};
}

Program taking(const Shape& shape) {
  Program program;
  program.symbols = {{"rows", 1, 100, 4}};
  program.inputs = {{"x", std::nullopt, DType::F16, shape}};
  return program;
}

int count(const Graph& graph, Prim prim) {
  return static_cast<int>(std::ranges::count(graph.nodes, prim, &cupola::Node::prim));
}

TEST(Lower, InfersTypesAndKeepsTiedWeightsOnce) {
  Program program = taking({kSize, 3, 8});
  const Tensor weight = Tensor::allocate(DType::F16, {8, 8});
  program.weights = {{Weight::Kind::Parameter, "a", "first.weight", weight},
                     {Weight::Kind::Parameter, "b", "second.weight", weight}};
  append(program, "hidden", "aten::linear", {ref("x"), ref("a")});
  append(program, "out", "aten::linear", {ref("hidden"), ref("b")});
  const Graph graph = lower(program);
  EXPECT_EQ(graph[graph.outputs[0].node].shape, (Shape{kSize, 3, 8}));
  EXPECT_EQ(graph[graph.outputs[0].node].dtype, DType::F16);
  EXPECT_EQ(count(graph, Prim::Constant), 1);
  EXPECT_THAT(to_string(graph), HasSubstr("float16[1, 3*s0, 8] = matmul"));
}

TEST(Lower, OnlyAWriteToPartOfATensorScatters) {
  for (const auto& [view, scatters] : {std::pair("aten::transpose", 0), std::pair("aten::select", 1)}) {
    Program program = taking({kSize, 8});
    append(program, "view", view, {ref("x"), integer(1), integer(0)});
    append(program, "written", "aten::relu_", {ref("view")});
    const Graph graph = lower(program);
    EXPECT_EQ(count(graph, Prim::Scatter), scatters);
    EXPECT_EQ(graph.updates.size(), 1);
  }
}

TEST(Lower, AMoveBetweenDevicesIsACopy) {
  for (const bool moved : {false, true}) {
    Program program = taking({4});
    append(program, "y", "aten::to", {ref("x")});
    append(program, "z", "aten::relu_", {ref("y")});
    program.body.recorded_types = {{"x", {DType::F16, {4}, {{0}}, moved}}, {"y", {DType::F16, {4}, {{0}}, false}}};
    EXPECT_EQ(lower(program).updates.size(), moved ? 0 : 1);
  }
}

TEST(Lower, WhatCannotBeProvedBecomesAGuard) {
  Program program = taking({kSize});
  append(program, "pairs", "aten::view", {ref("x"), {Argument::List{integer(-1), integer(2)}}});
  const Graph graph = lower(program);
  ASSERT_EQ(graph.guards.size(), 1);
  for (int64_t rows = 1; rows < 8; ++rows) EXPECT_EQ(evaluate(graph.guards[0].must_be_zero, {&rows, 1}), rows % 2);
}

TEST(Lower, ListsEachUnsupportedNodeButNotItsUsers) {
  Program program = taking({4});
  append(program, "a", "aten::bincount", {ref("x")});
  append(program, "b", "aten::relu", {ref("a")});
  append(program, "c", "mine::magic", {ref("b")});
  append(program, "d", "aten::select", {ref("x"), integer(0), integer(4)});
  std::vector<std::string> listed;
  for (const UnsupportedNode& node : unsupported(program)) listed.push_back(node.op);
  EXPECT_THAT(listed, testing::ElementsAre("aten.bincount.default", "mine.magic.default", "aten.select.default"));
  EXPECT_THAT([&] { lower(program); }, ThrowsMessage<Error>(HasSubstr("mine.magic.default in module 'block'")));
}

TEST(Lower, RefusesAResultThatDiffersFromTheRecordedOne) {
  Program program = taking({4});
  append(program, "y", "aten::relu", {ref("x")});
  program.body.recorded_types.emplace("y", TensorType{DType::F32, {4}});
  EXPECT_THAT([&] { lower(program); },
              ThrowsMessage<Error>(HasSubstr("float32[4], but its lowering gives float16[4]")));
}

TEST(InputSpecs, NarrowARangeOrMakeItStatic) {
  Program program = taking({kSize * 2, 3});
  apply_input_specs(program, {{{4, 3}, {6, 3}, {10, 3}, DType::F32, {1, 0}}});
  EXPECT_THAT(program.symbols, testing::ElementsAre(testing::FieldsAre("rows", 2, 5, 3, testing::IsEmpty())));
  apply_input_specs(program, {{{8, 3}, {8, 3}, {8, 3}}});
  append(program, "y", "aten::relu", {ref("x")});
  const Graph graph = lower(program);
  EXPECT_TRUE(graph.symbols.empty());
  EXPECT_EQ(graph.inputs[0].order, (std::vector{1, 0}));
  EXPECT_EQ(graph[graph.inputs[0].node].dtype, DType::F32);
  EXPECT_EQ(graph[graph.outputs[0].node].dtype, DType::F16);
  EXPECT_EQ(graph[graph.outputs[0].node].shape, (Shape{8, 3}));
}

TEST(InputSpecs, CannotWidenTheExport) {
  const std::pair<std::vector<int64_t>, const char*> cases[] = {{{4, 4, 5}, "exported for 3"},
                                                                {{101, 101, 3}, "exported for 1 to 100"},
                                                                {{4, 6, 3}, "tied to another axis"},
                                                                {{5, 5, 3}, "rows is even"},
                                                                {{4, 4}, "has 3 axes"}};
  for (const auto& [shape, message] : cases) {
    Program program = taking({kSize, kSize, 3});
    program.guards = {{mod(kSize, 2), "rows is even"}};
    const InputSpec spec{shape, shape, shape};
    EXPECT_THAT([&] { apply_input_specs(program, {spec}); }, ThrowsMessage<Error>(HasSubstr(message)));
  }
}

TEST(OperatorsPage, IsCurrent) {
  const std::string marker = "<!-- The rest is generated from the tables in src/lower by lower_test. -->\n";
  std::ostringstream contents;
  contents << std::ifstream(CUPOLA_OPERATORS_PAGE).rdbuf();
  const std::string page = contents.str();
  std::string expected = page.substr(0, page.find(marker)) + marker + "\n| Family | Operators |\n|---|---|\n";
  for (const auto& [family, operators] : supported_operators()) {
    expected += "| " + family + " |";
    for (const std::string& name : operators) expected += " `" + name.substr(name.starts_with("aten::") ? 6 : 0) + "`";
    expected += " |\n";
  }
  if (page == expected) return;
  const std::string fresh = testing::TempDir() + "operators.md";
  std::ofstream(fresh) << expected;
  FAIL() << "docs/operators.md is out of date: copy " << fresh << " over it";
}

}  // namespace
}  // namespace cupola::aten
