// The signature of an exported program: its inputs, weights, outputs, sizes and guards.
#include "import/exported_program.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "import/export_schema.hpp"
#include "import/size_math.hpp"
#include "import/size_parser.hpp"
#include "ir/error.hpp"
#include "platform/json.hpp"

namespace cupola::aten {
namespace {

using nlohmann::json;
using Path = std::vector<std::string>;

constexpr int kSchemaMajor = 8;
constexpr size_t kDeepestTree = 100;

std::string joined(std::span<const std::string> keys, char separator) {
  std::string text;
  for (const std::string& key : keys) text += (text.empty() ? "" : std::string(1, separator)) + key;
  return text;
}

class ProgramReader {
 public:
  ProgramReader(const json& root, const std::map<std::string, Tensor>& tensors)
      : root_(root), module_(root.at("graph_module")), tensors_(tensors) {}

  Program read() {
    if (const int major = root_.at("schema_version").at("major").get<int>(); major != kSchemaMajor) {
      fail(ErrorKind::Unsupported, "the program has export schema {}, and Cupola reads schema {} (PyTorch 2.11 on)",
           major, kSchemaMajor);
    }
    program_.body = read_body(module_.at("graph"));
    for (const auto& [name, type] : program_.body.recorded_types) {
      if (type.on_gpu) program_.device = "cuda";
    }
    const json& call = module_.at("module_call_graph").at(0).at("signature");
    program_.in_spec = call.at("in_spec").get<std::string>();
    program_.out_spec = call.at("out_spec").get<std::string>();
    for (const json& spec : module_.at("signature").at("input_specs")) read_input_spec(spec);
    for (const json& spec : module_.at("signature").at("output_specs")) read_output_spec(spec);
    name_outputs();
    name_input_paths(call.value("forward_arg_names", json()));
    for (const json& code : root_.value("guards_code", json::array())) read_guard(code.get<std::string>());
    return std::move(program_);
  }

 private:
  void read_input_spec(const json& spec) {
    if (spec.contains("parameter")) return read_weight(Weight::Kind::Parameter, spec["parameter"], "parameter_name");
    if (spec.contains("buffer")) return read_weight(Weight::Kind::Buffer, spec["buffer"], "buffer_name");
    if (spec.contains("tensor_constant")) {
      return read_weight(Weight::Kind::Constant, spec["tensor_constant"], "tensor_constant_name");
    }
    if (spec.contains("constant_input")) {
      const json& input = spec["constant_input"];
      program_.inputs.push_back({input.at("name").get<std::string>(), read_argument(input.at("value"))});
      return;
    }
    if (!spec.contains("user_input")) {
      fail(ErrorKind::Unsupported, "the model uses a script object or an operator with side effects");
    }
    const json& argument = spec["user_input"].at("arg");
    if (argument.contains("as_tensor")) return read_tensor_input(argument["as_tensor"].at("name").get<std::string>());
    Argument constant = read_argument(argument);
    if (const Ref* ref = std::get_if<Ref>(&constant.value)) {
      fail(ErrorKind::Unsupported, "input '{}' is a Python number marked as dynamic; pass it as a tensor", ref->name);
    }
    program_.inputs.push_back({fmt::format("input_{}", program_.inputs.size()), std::move(constant)});
  }

  void read_weight(Weight::Kind kind, const json& spec, const char* name_field) {
    const auto value = spec.at("arg").at("name").get<std::string>(), name = spec.at(name_field).get<std::string>();
    const auto found = tensors_.find(name);
    // A complex tensor, say. What uses it is unsupported, which leaves the rest of the model to compile.
    const json& types = module_.at("graph").at("tensor_values");
    if (types.contains(value) && !program_.body.recorded_types.contains(value)) return;
    if (found == tensors_.end())
      fail(ErrorKind::BadFile,
           "the exported program lacks its tensor '{}', or has a complex or sparse one in its place", name);
    program_.weights.push_back({kind, value, name, found->second});
  }

  void read_tensor_input(const std::string& name) {
    const json& meta = module_.at("graph").at("tensor_values").at(name);
    Input input{name, std::nullopt, dtype_of_tensor(meta, name)};
    for (const json& size : meta.at("sizes")) {
      input.shape.push_back(read_size(size, fmt::format("{}.shape[{}]", name, input.shape.size())));
    }
    const auto& order = program_.body.recorded_types.at(name).order;
    if (order && !std::is_sorted(order->begin(), order->end())) input.order = *order;
    program_.inputs.push_back(std::move(input));
  }

  Expr read_size(const json& entry, const std::string& place) {
    const std::optional<int64_t> hint = hint_of(entry);
    if (hint < 0 && hint) fail(ErrorKind::BadFile, "{} is negative", place);
    if (hint > kUnbounded) fail(ErrorKind::BadFile, "{} is too large", place);
    if (entry.contains("as_int")) return *hint;
    const size_t known = program_.symbols.size();
    const Expr size = parse_size(entry.at("as_expr").at("expr_str").get<std::string>(),
                                 {.symbol = [this](const std::string& name) { return symbol_named(name); }});
    if (program_.symbols.size() == known) return size;
    // A new symbol comes alone, or as scale * symbol + offset.
    Symbol& symbol = program_.symbols.back();
    const Expr alone = Expr::symbol(static_cast<int>(known), symbol.min, symbol.max);
    const auto scale = exact_div(size - size.offset(), alone);
    if (program_.symbols.size() > known + 1 || !scale || !scale->is_constant() || scale->offset() <= 0) {
      fail(ErrorKind::Unsupported, "{} is {}, which does not determine its symbols", place, to_string(size));
    }
    if (hint) symbol.hint = std::clamp((*hint - size.offset()) / scale->offset(), symbol.min, symbol.max);
    if (size == alone) symbol.name = place;
    return size;
  }

  Expr symbol_named(const std::string& name) {
    if (const auto found = symbols_.find(name); found != symbols_.end()) return found->second;
    const json range = root_.at("range_constraints").value(name, json::object());
    const auto limit = [&](const char* key, int64_t otherwise) {
      const json value = range.value(key, json());
      return value.is_null() ? otherwise : std::clamp<int64_t>(value.get<int64_t>(), 0, kUnbounded);
    };
    const int64_t least = limit("min_val", 0), most = limit("max_val", kUnbounded);
    if (least > most) fail(ErrorKind::BadFile, "the range of size {} is empty", name);
    if (least == most) return least;
    program_.symbols.push_back({name, least, most, std::clamp<int64_t>(2, least, most)});
    return symbols_[name] = Expr::symbol(static_cast<int>(program_.symbols.size()) - 1, least, most);
  }

  void read_output_spec(const json& spec) {
    if (spec.contains("user_output")) {
      const json& argument = spec["user_output"].at("arg");
      Output output{Output::Kind::Constant, "", read_argument(argument)};
      if (std::holds_alternative<Ref>(output.value.value)) {
        output.kind = argument.contains("as_tensor") ? Output::Kind::Tensor : Output::Kind::Size;
      }
      program_.outputs.push_back(std::move(output));
      return;
    }
    for (const std::string kind : {"buffer", "parameter", "user_input"}) {
      if (!spec.contains(kind + "_mutation")) continue;
      const json& mutation = spec[kind + "_mutation"];
      auto target = mutation.at(kind + "_name").get<std::string>();
      const auto weight = std::find_if(program_.weights.begin(), program_.weights.end(),
                                       [&](const Weight& candidate) { return candidate.name == target; });
      if (kind != "user_input" && weight != program_.weights.end()) target = weight->value;
      program_.mutations.push_back({{target}, {mutation.at("arg").at("name").get<std::string>()}});
      return;
    }
    fail(ErrorKind::Unsupported, "the program computes gradients or has side effects; export it for inference");
  }

  // A dict lists its keys, and a named tuple its fields. Other containers number their children.
  Path keys_of_children(const json& tree) const {
    json keys;
    if (const json& context = tree.at("context"); context.is_string()) {
      const auto& text = context.get_ref<const std::string&>();
      if (json::accept(text)) keys = parse_json(text);
      const auto tuples = module_.find("treespec_namedtuple_fields");
      if (tuples != module_.end() && tuples->contains(text)) keys = tuples->at(text).at("field_names");
      if (keys.is_array() && !keys.empty() && keys[0].is_array()) keys = json(keys[0]);  // a dataclass
    }
    Path names(tree.at("children_spec").size());
    const bool named = keys.is_array() && keys.size() == names.size();
    for (size_t i = 0; i < names.size(); ++i) {
      names[i] = !named ? std::to_string(i) : keys[i].is_string() ? keys[i].get<std::string>() : keys[i].dump();
    }
    return names;
  }

  void collect_leaves(const json& tree, Path& path, std::vector<Path>& leaves) const {
    if (path.size() > kDeepestTree) fail(ErrorKind::BadFile, "the model's signature is nested too deeply");
    if (tree.at("type").is_null()) leaves.push_back(path);
    const Path keys = keys_of_children(tree);
    for (size_t child = 0; child < keys.size(); ++child) {
      path.push_back(keys[child]);
      collect_leaves(tree.at("children_spec").at(child), path, leaves);
      path.pop_back();
    }
  }

  std::vector<Path> leaves_of(const std::string& spec, size_t expected) const {
    std::vector<Path> leaves;
    Path path;
    collect_leaves(parse_json(spec).at(1), path, leaves);
    if (leaves.size() != expected) fail(ErrorKind::BadFile, "the model's signature does not match its graph");
    return leaves;
  }

  void name_outputs() {
    const std::vector<Path> leaves = leaves_of(program_.out_spec, program_.outputs.size());
    for (size_t i = 0; i < leaves.size(); ++i) {
      const std::string path = leaves[i].empty() ? "0" : joined(leaves[i], '.');
      program_.outputs[i].name = path.empty() || (path[0] >= '0' && path[0] <= '9') ? "output_" + path : path;
    }
  }

  // Guards name an input by its path from an argument of forward. The spec's root is (args, kwargs).
  void name_input_paths(const json& argument_names) {
    std::vector<Path> leaves = leaves_of(program_.in_spec, program_.inputs.size());
    for (size_t i = 0; i < leaves.size(); ++i) {
      Path& path = leaves[i];
      input_paths_.emplace(fmt::format("flat_args_{}", i), i);
      if (path.size() < 2) continue;
      for (size_t position = 0; path[0] == "0" && position < argument_names.size(); ++position) {
        if (path[1] != std::to_string(position)) continue;
        path[1] = argument_names.at(position).get<std::string>();
        break;
      }
      input_paths_.emplace(joined(std::span(path).subspan(1), '_'), i);
    }
  }

  Expr guarded_size(const Path& path, int axis) const {
    auto found = input_paths_.find(joined(path, '_'));
    // A keyword that forward takes through **kwargs has that dict's name in front.
    if (found == input_paths_.end() && !path.empty())
      found = input_paths_.find(joined(std::span(path).subspan(1), '_'));
    if (found != input_paths_.end()) {
      const Input& input = program_.inputs[found->second];
      if (axis >= 0 && static_cast<size_t>(axis) < input.shape.size()) return input.shape[axis];
      if (axis < 0 && input.constant && std::holds_alternative<int64_t>(input.constant->value)) {
        return std::get<int64_t>(input.constant->value);
      }
    }
    fail(ErrorKind::Unsupported, "the export has a condition on '{}', which is not the size of an input",
         joined(path, '.'));
  }

  void read_guard(const std::string& code) {
    // An engine gives the same values for every layout of its inputs.
    if (code.find(".stride()") != code.npos || code.find(".storage_offset()") != code.npos) return;
    const auto size = [this](const Path& path, int axis) { return guarded_size(path, axis); };
    add_guard(program_.guards, parse_size(code, {.input = size}), code);
  }

  const json &root_, &module_;
  const std::map<std::string, Tensor>& tensors_;
  Program program_;
  std::map<std::string, Expr> symbols_;
  std::map<std::string, size_t> input_paths_;
};

}  // namespace

Program read_exported_program(std::string_view text, const std::map<std::string, Tensor>& tensors) {
  try {
    return ProgramReader(parse_json(text), tensors).read();
  } catch (const json::exception& error) {
    fail(ErrorKind::BadFile, "the exported program is malformed: {}", error.what());
  }
}

}  // namespace cupola::aten
