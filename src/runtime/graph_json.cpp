#include "runtime/graph_json.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "ir/error.hpp"
#include "ir/polynomial.hpp"
#include "platform/formats.hpp"
#include "runtime/plugin_json.hpp"

namespace cupola {
namespace {

using Json = nlohmann::json;

constexpr std::array<std::string_view, 7> kAtomKinds = {"symbol", "axis", "value", "floor_div", "mod", "min", "max"};
// Atoms are shared, so a short table could stand for an expression too deep or too long to walk.
constexpr int kDeepestAtom = 256;
constexpr size_t kLargestAtom = size_t{1} << 22;

class Writer {
 public:
  explicit Writer(const std::function<size_t(const Tensor&)>& store_blob) : store_blob_(store_blob) {}

  Json write(const Graph& graph) {
    Json json = computation(graph);
    for (const char* list : {"symbols", "guards"}) json[list] = Json::array();
    for (const auto& [name, min, max, hint, profiles] : graph.symbols) {
      json["symbols"].push_back({{"name", name}, {"min", min}, {"max", max}, {"hint", hint}});
      if (!profiles.empty()) json["symbols"].back()["profiles"] = profiles;
    }
    for (const Guard& guard : graph.guards) {
      json["guards"].push_back({{"zero", expr(guard.must_be_zero)}, {"text", guard.text}});
    }
    if (!graph.assertions.empty()) json["assertions"] = graph.assertions;
    for (const Graph& other : graph.alternatives) json["alternatives"].push_back(Writer(store_blob_).write(other));
    json["atoms"] = std::move(atoms_);
    return json;
  }

 private:
  // The part of a graph that a loop's body has too.
  Json computation(const Graph& graph) {
    Json json = Json::object();
    for (const char* list : {"nodes", "inputs", "outputs", "updates"}) json[list] = Json::array();
    for (const Node& each : graph.nodes) json["nodes"].push_back(node(each));
    for (const auto& [name, id, order, state] : graph.inputs) {
      json["inputs"].push_back({{"name", name}, {"node", id}, {"order", order}});
      if (state) json["inputs"].back()["state"] = store_blob_(*state);
    }
    for (const auto& [name, id, symbol] : graph.outputs) {
      json["outputs"].push_back({{"name", name}, {"node", id}});
      if (symbol) json["outputs"].back()["symbol"] = *symbol;
    }
    for (const auto& [input, id] : graph.updates) json["updates"].push_back({{"input", input}, {"node", id}});
    return json;
  }

  Json node(const Node& node) {
    Json json = {{"prim", name_of(node.prim)},
                 {"dtype", name_of(node.dtype)},
                 {"shape", exprs(node.shape)},
                 {"inputs", node.inputs}};
    if (!node.module.empty()) json["module"] = node.module;
    std::visit([&](const auto& attr) { put(json, attr); }, node.attr);
    return json;
  }

  static void put(Json& /*json*/, std::monostate /*none*/) {}
  void put(Json& json, const ConstantAttr& attr) {
    json["blob"] = store_blob_(attr.tensor);
    json["name"] = attr.name;
  }
  // JSON has no NaN or infinity, so a float is stored as its bits.
  static void put(Json& json, const Scalar& value) {
    if (const auto* real = std::get_if<double>(&value)) {
      json["float_bits"] = std::bit_cast<uint64_t>(*real);
    } else {
      json["int"] = std::get<int64_t>(value);
    }
  }
  void put(Json& json, const Expr& element) { json["element"] = expr(element); }
  static void put(Json& json, Op op) { json["op"] = info(op).name; }
  void put(Json& json, const IndexMap& index) { json["index"] = exprs(index); }
  void put(Json& json, const ScatterAttr& attr) {
    put(json, attr.index);
    if (attr.combine) put(json, *attr.combine);
  }
  static void put(Json& json, const AxisAttr& attr) { json["axis"] = attr.axis; }
  static void put(Json& json, const ReduceAttr& attr) {
    put(json, attr.op);
    json["axes"] = attr.axes;
  }
  static void put(Json& json, const ScanAttr& attr) {
    put(json, attr.op);
    json["axis"] = attr.axis;
  }
  static void put(Json& json, const SortAttr& attr) {
    json["axis"] = attr.axis;
    json["descending"] = attr.descending;
  }
  static void put(Json& json, const ConvAttr& attr) {
    json["stride"] = attr.stride;
    json["dilation"] = attr.dilation;
    json["pad_before"] = attr.pad_before;
    json["pad_after"] = attr.pad_after;
    json["groups"] = attr.groups;
  }
  static void put(Json& json, const AttentionAttr& attr) {
    json["scale_bits"] = std::bit_cast<uint64_t>(attr.scale);
    json["causal"] = attr.causal;
  }
  static void put(Json& json, const QuantiseAttr& attr) {
    if (attr.values) json["values"] = name_of(*attr.values);
    json["scale_bits"] = std::bit_cast<uint64_t>(double{attr.scale});
    json["zero_point"] = attr.zero_point;
    json["weights"] = name_of(attr.weights);
    json["from_model"] = attr.from_model;
  }
  void put(Json& json, const LoopAttr& attr) {
    json["body"] = computation(*attr.body);
    json["sequences"] = attr.sequences;
  }
  void put(Json& json, const PluginAttr& attr) {
    json["plugin"] = plugin_to_json(attr, [this](const Expr& size) { return expr(size); });
  }
  static void put(Json& /*json*/, const NormAttr& /*attr*/) {
    fail(ErrorKind::Internal, "an optimised graph is never saved");
  }

  Json exprs(const std::vector<Expr>& list) {
    Json json = Json::array();
    for (const Expr& each : list) json.push_back(expr(each));
    return json;
  }

  Json expr(const Expr& expr) {
    if (expr.is_constant()) return expr.offset();
    Json json = Json::array({expr.offset()});
    for (const Expr::Term& term : expr.terms()) {
      Json product = Json::array({term.coefficient});
      for (const AtomPtr& factor : term.factors) product.push_back(atom(*factor));
      json.push_back(std::move(product));
    }
    return json;
  }

  size_t atom(const Atom& atom) {
    Json json = Json::array({kAtomKinds.at(static_cast<size_t>(atom.kind)), atom.id, expr(atom.a), expr(atom.b),
                             atom.range.min, atom.range.max});
    const auto [entry, is_new] = atom_numbers_.try_emplace(json.dump(), atoms_.size());
    if (is_new) atoms_.push_back(std::move(json));
    return entry->second;
  }

  const std::function<size_t(const Tensor&)>& store_blob_;
  Json atoms_ = Json::array();
  std::unordered_map<std::string, size_t> atom_numbers_;
};

void require(bool holds, std::string_view fault) {
  if (!holds) fail(ErrorKind::BadFile, "{}", fault);
}

template <class T>
T named(const Json& json, std::optional<T> (*look_up)(std::string_view)) {
  const auto& name = json.get_ref<const std::string&>();
  if (const auto value = look_up(name)) return *value;
  fail(ErrorKind::BadFile, "it uses '{}', which this version of Cupola does not know", name);
}

class Reader {
 public:
  explicit Reader(const std::vector<MappedFile>& blobs) : blobs_(blobs) {}

  Graph read(const Json& json) {
    Graph graph;
    for (const Json& each : json.at("symbols")) {
      Symbol symbol{each.at("name"), each.at("min"), each.at("max"), each.at("hint")};
      if (each.contains("profiles")) each.at("profiles").get_to(symbol.profiles);
      require(symbol.min <= symbol.max, "a size has an empty range");
      graph.symbols.push_back(symbol);
    }
    for (const Json& each : json.at("atoms")) add_atom(each, graph.symbols.size());
    for (const Json& each : json.at("guards")) graph.guards.push_back({expr(each.at("zero")), each.at("text")});
    symbols_ = graph.symbols;
    read_computation(json, graph);
    verify(graph);
    if (json.contains("assertions")) json.at("assertions").get_to(graph.assertions);
    if (!json.contains("alternatives")) return graph;
    for (const Json& each : json.at("alternatives")) {
      require(!each.contains("alternatives"), "an alternative has alternatives");
      const Graph& other = graph.alternatives.emplace_back(Reader(blobs_).read(each));
      const auto is_count = [](const GraphOutput& output) { return output.symbol.has_value(); };
      require(other.symbols.size() == graph.symbols.size() && std::ranges::none_of(other.outputs, is_count),
              "an alternative has sizes of its own");
    }
    return graph;
  }

 private:
  struct Entry {
    AtomPtr atom;
    int depth = 1;
    size_t size = 1;
  };

  void read_computation(const Json& json, Graph& graph) const {
    for (const Json& each : json.at("nodes")) graph.nodes.push_back(node(each));
    for (const Json& each : json.at("inputs")) {
      GraphInput input{each.at("name"), each.at("node"), each.at("order")};
      require(input.node >= 0 && input.node < graph.size(), "an input has no node");
      if (each.contains("state")) input.initial_state = tensor(each.at("state"), graph[input.node]);
      require(input.initial_state || graph.inputs.empty() || !graph.inputs.back().initial_state,
              "an input comes after the state");
      graph.inputs.push_back(std::move(input));
    }
    for (const Json& each : json.at("outputs")) {
      graph.outputs.push_back({each.at("name"), each.at("node")});
      if (each.contains("symbol")) graph.outputs.back().symbol = each.at("symbol").get<int>();
    }
    for (const Json& each : json.at("updates")) graph.updates.push_back({each.at("input"), each.at("node")});
  }

  LoopAttr loop(const Json& json) const {
    for (const Json& each : json.at("body").at("nodes")) require(!each.contains("body"), "a loop holds a loop");
    Graph body{.symbols = symbols_};
    read_computation(json.at("body"), body);
    return {std::make_shared<Graph>(std::move(body)), json.at("sequences")};
  }

  Node node(const Json& json) const {
    Node node{named(json.at("prim"), prim_named), named(json.at("dtype"), dtype_named), exprs(json.at("shape")),
              json.at("inputs")};
    node.attr = attr(json, node);
    node.module = json.value("module", "");
    return node;
  }

  Attr attr(const Json& json, const Node& node) const {
    const auto op = [&] { return named(json.at("op"), op_named); };
    const auto real = [&](const char* key) { return std::bit_cast<double>(json.at(key).get<uint64_t>()); };
    switch (node.prim) {
      case Prim::Constant: return ConstantAttr{tensor(json.at("blob"), node), json.at("name")};
      case Prim::Fill: return json.contains("int") ? Scalar(json.at("int").get<int64_t>()) : Scalar(real("float_bits"));
      case Prim::Index: return expr(json.at("element"));
      case Prim::Pointwise: return op();
      case Prim::View:
      case Prim::Gather: return exprs(json.at("index"));
      case Prim::Scatter:
        return ScatterAttr{exprs(json.at("index")), json.contains("op") ? std::optional(op()) : std::nullopt};
      case Prim::Concat: return AxisAttr{json.at("axis")};
      case Prim::Reduce: return ReduceAttr{op(), json.at("axes")};
      case Prim::Scan: return ScanAttr{op(), json.at("axis")};
      case Prim::Sort: return SortAttr{json.at("axis"), json.at("descending")};
      case Prim::Conv:
        return ConvAttr{json.at("stride"), json.at("dilation"), json.at("pad_before"), json.at("pad_after"),
                        json.at("groups")};
      case Prim::Attention: return AttentionAttr{real("scale_bits"), json.at("causal")};
      case Prim::Quantise:
        return QuantiseAttr{
            json.contains("values") ? std::optional(named(json.at("values"), dtype_named)) : std::nullopt,
            static_cast<float>(real("scale_bits")), json.at("zero_point"),
            named(json.at("weights"), weight_format_named), json.at("from_model")};
      case Prim::Loop: return loop(json);
      case Prim::Plugin: return plugin_from_json(json.at("plugin"), [this](const Json& size) { return expr(size); });
      case Prim::Saturate:
      case Prim::Input:
      case Prim::Cast:
      case Prim::MatMul:
      case Prim::Moments:
      case Prim::NormMatMul: break;
    }
    return {};
  }

  Tensor tensor(const Json& number, const Node& node) const {
    require(number.get<size_t>() < blobs_.size(), "a tensor has no blob");
    const MappedFile& blob = blobs_[number.get<size_t>()];
    Tensor tensor{node.dtype, {}, blob.data};
    auto bytes = static_cast<double>(size_of(node.dtype));  // a product of integers could wrap round to the right value
    for (const Expr& size : node.shape) {
      require(size.is_constant() && size.offset() >= 0, "a tensor has no fixed shape");
      tensor.shape.push_back(size.offset());
      bytes *= static_cast<double>(size.offset());
    }
    require(is_sane_shape(tensor.shape) && bytes == static_cast<double>(blob.size), "a tensor does not fill its blob");
    return tensor;
  }

  std::vector<Expr> exprs(const Json& json) const {
    require(json.size() <= kMostTensorAxes, "a tensor has too many axes");
    std::vector<Expr> list;
    for (const Json& each : json) list.push_back(expr(each));
    return list;
  }

  // `user` is the atom that it is an operand of.
  Expr expr(const Json& json, Entry* user = nullptr) const {
    if (!json.is_array()) return json.get<int64_t>();
    std::vector<Expr::Term> terms;
    for (size_t i = 1; i < json.size(); ++i) {
      Expr::Term& term = terms.emplace_back(Expr::Term{json[i].at(0), {}});
      for (size_t j = 1; j < json[i].size(); ++j) {
        require(json[i][j].get<size_t>() < atoms_.size(), "an expression uses an atom that does not exist");
        const Entry& entry = atoms_[json[i][j].get<size_t>()];
        term.factors.push_back(entry.atom);
        if (user == nullptr) continue;
        user->depth = std::max(user->depth, entry.depth + 1);
        user->size += entry.size;
      }
    }
    return Expr::from_terms(json.at(0), std::move(terms));
  }

  void add_atom(const Json& json, size_t symbols) {
    const auto found = std::ranges::find(kAtomKinds, json.at(0).get<std::string>());
    require(found != kAtomKinds.end(), "an atom is of no known kind");
    const auto kind = static_cast<Atom::Kind>(found - kAtomKinds.begin());
    const int id = json.at(1);
    require(id >= 0 && (kind != Atom::Kind::Symbol || static_cast<size_t>(id) < symbols), "a variable does not exist");
    Entry entry;
    // It is rebuilt as it was, not simplified again, so that its groups keep the text that tuning results name.
    entry.atom = make_atom(kind, id, expr(json.at(2), &entry), expr(json.at(3), &entry), {json.at(4), json.at(5)});
    require(entry.depth <= kDeepestAtom && entry.size <= kLargestAtom, "an expression is too large");
    atoms_.push_back(std::move(entry));
  }

  const std::vector<MappedFile>& blobs_;
  std::vector<Symbol> symbols_;
  std::vector<Entry> atoms_;
};

}  // namespace

Json graph_to_json(const Graph& graph, const std::function<size_t(const Tensor&)>& store_blob) {
  return Writer(store_blob).write(graph);
}

Graph graph_from_json(const Json& json, const std::vector<MappedFile>& blobs) { return Reader(blobs).read(json); }

}  // namespace cupola
