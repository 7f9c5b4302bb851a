#include "runtime/engine_file.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <nlohmann/json.hpp>
#include <ostream>

#include "ir/error.hpp"
#include "platform/cache.hpp"
#include "platform/formats.hpp"
#include "platform/json.hpp"
#include "runtime/graph_json.hpp"
#include "runtime/weights.hpp"

namespace cupola {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kMagic = "\211CUPOLA\n";
// Version 2 only adds keys, so one reader serves both.
constexpr uint64_t kOldestVersion = 1, kVersion = 2;
constexpr size_t kAlignment = 64;

struct Header {
  std::array<char, 8> magic;
  uint64_t version, file_bytes, manifest_bytes;
  std::array<char, 32> checksum;

  std::string_view text() const { return {reinterpret_cast<const char*>(this), sizeof(Header)}; }
};
static_assert(sizeof(Header) == kAlignment && std::endian::native == std::endian::little);

size_t padding_after(size_t bytes) { return (kAlignment - bytes % kAlignment) % kAlignment; }

std::string checksum_of(const Header& header, std::string_view manifest) {
  return hash_text(std::string(header.text().substr(0, offsetof(Header, checksum))) + hash_text(manifest));
}

class BlobList {
 public:
  // Tied weights have one address, and so one blob.
  size_t add(std::string_view bytes) {
    const auto [entry, is_new] = numbers_.try_emplace({bytes.data(), bytes.size()}, blobs_.size());
    if (is_new) blobs_.push_back(bytes);
    return entry->second;
  }
  const std::vector<std::string_view>& all() const { return blobs_; }

 private:
  std::vector<std::string_view> blobs_;
  std::map<std::pair<const void*, size_t>, size_t> numbers_;
};

Json method_json(const Blueprint& blueprint, BlobList& blobs) {
  const auto store = [&](const Tensor& tensor) {
    return blobs.add({reinterpret_cast<const char*>(tensor.data.get()), tensor.bytes()});
  };
  Json manifest;
  manifest["method"] = blueprint.method;
  manifest["graph"] = graph_to_json(blueprint.graph, store);
  for (const auto& [name, weight] : blueprint.weights) {
    Json& json = manifest["weights"][name];
    if (weight.use != NamedWeight::Use::Held) {
      json = weight.use == NamedWeight::Use::Unused ? "unused" : "consumed";
      continue;
    }
    json["blob"] = store(weight.tensor);
    json["dtype"] = name_of(weight.tensor.dtype);
    json["shape"] = weight.tensor.shape;
  }
  manifest["tf32_matmul"] = blueprint.precision.tf32_matmul;
  manifest["tf32_conv"] = blueprint.precision.tf32_conv;
  manifest["metadata"] = blobs.add(blueprint.metadata);
  if (!blueprint.precision_report.empty()) manifest["precision_report"] = blueprint.precision_report;
  manifest["plans"] = Json::object();
  for (const auto& [fingerprint, plan] : blueprint.plans) {
    Json& json = manifest["plans"][fingerprint];
    json["tactics"] = plan.choices;
    json["seconds"] = plan.seconds;
    json["binaries"] = Json::object();
    for (const KernelBinary& binary : plan.binaries) json["binaries"][binary.key] = blobs.add(binary.image);
  }
  return manifest;
}

std::string make_manifest(const Blueprint& blueprint, BlobList& blobs) {
  Json manifest = method_json(blueprint, blobs);
  for (const Blueprint& other : blueprint.other_methods) manifest["other_methods"].push_back(method_json(other, blobs));
  for (const std::string_view blob : blobs.all()) {
    Json& json = manifest["blobs"].emplace_back();
    json["bytes"] = blob.size();
    json["checksum"] = hash_text(blob);
  }
  return manifest.dump(-1, ' ', false, Json::error_handler_t::replace);
}

[[noreturn]] void refuse(std::string_view fault) { fail(ErrorKind::BadFile, "{}", fault); }

std::string_view read_manifest(std::string_view file) {
  if (file.empty()) refuse("it is empty");
  if (file.starts_with("PK")) refuse("it is a ZIP archive, such as a .pt2 file, which must be compiled first");
  if (!file.starts_with(kMagic) && !kMagic.starts_with(file)) {
    const std::string_view kind = kind_of_file(file);
    refuse(kind.empty() ? "it is not a Cupola engine" : fmt::format("it is {}", kind));
  }
  if (file.size() < sizeof(Header)) refuse("it is truncated");
  Header header{};
  std::memcpy(&header, file.data(), sizeof(Header));
  if (header.version < kOldestVersion || header.version > kVersion) {
    refuse(fmt::format("it has format version {}, and this Cupola reads versions {} to {}; it is newer or damaged",
                       header.version, kOldestVersion, kVersion));
  }
  const std::string_view manifest =
      file.substr(sizeof(Header), std::min<uint64_t>(header.manifest_bytes, kLargestJson));
  const bool sealed = header.text().ends_with(checksum_of(header, manifest));
  if (file.size() < header.file_bytes && (sealed || manifest.size() < header.manifest_bytes)) {
    refuse(fmt::format("it is truncated, with {} of its {} bytes", file.size(), header.file_bytes));
  }
  if (!sealed) refuse("it is damaged: the manifest does not match its checksum");
  if (file.size() > header.file_bytes) refuse("it is damaged: there are bytes after its end");
  return manifest;
}

std::vector<MappedFile> read_blobs(const MappedFile& file, size_t position, const Json& list) {
  std::vector<MappedFile> blobs;
  for (const Json& entry : list) {
    const size_t start = position + padding_after(position), bytes = entry.at("bytes");
    if (start > file.size || bytes > file.size - start) refuse("it is damaged: a blob runs past its end");
    const MappedFile blob{{file.data, file.data.get() + start}, bytes};
    if (file.text().substr(position, start - position).find_first_not_of('\0') != std::string_view::npos ||
        entry.at("checksum") != hash_text(blob.text())) {
      refuse(fmt::format("it is damaged: blob {} does not match its checksum", blobs.size()));
    }
    blobs.push_back(blob);
    position = start + bytes;
  }
  if (position != file.size) refuse("it is damaged: there are bytes after its last blob");
  return blobs;
}

NamedWeight read_weight(const Json& json, const std::vector<MappedFile>& blobs) {
  if (json.is_string()) return {json == "unused" ? NamedWeight::Use::Unused : NamedWeight::Use::Consumed};
  const size_t blob = json.at("blob");
  const std::optional<DType> dtype = dtype_named(json.at("dtype").get<std::string>());
  if (blob >= blobs.size() || !dtype) refuse("it names a weight that it lacks");
  return {NamedWeight::Use::Held, {*dtype, json.at("shape").get<std::vector<int64_t>>(), blobs[blob].data}};
}

Blueprint read_method(const Json& manifest, const std::vector<MappedFile>& blobs) {
  const auto blob_text = [&](const Json& number) {
    if (number.get<size_t>() >= blobs.size()) refuse("it refers to a blob that it lacks");
    return std::string(blobs[number.get<size_t>()].text());
  };
  Blueprint blueprint{graph_from_json(manifest.at("graph"), blobs),
                      {manifest.at("tf32_matmul"), manifest.at("tf32_conv")},
                      blob_text(manifest.at("metadata"))};
  blueprint.precision_report = manifest.value("precision_report", "");
  for (const auto& [fingerprint, json] : manifest.at("plans").items()) {
    TunedPlan& plan = blueprint.plans[fingerprint];
    json.at("tactics").get_to(plan.choices);
    json.at("seconds").get_to(plan.seconds);
    for (const auto& [key, number] : json.at("binaries").items()) plan.binaries.push_back({key, blob_text(number)});
  }
  blueprint.method = manifest.value("method", blueprint.method);
  if (const auto weights = manifest.find("weights"); weights != manifest.end()) {
    for (const auto& [name, json] : weights->items()) blueprint.weights[name] = read_weight(json, blobs);
  }
  note_consumed_weights(blueprint);  // so that every tensor that is left has been checked with the graph
  return blueprint;
}

Blueprint read_blueprint(const MappedFile& file) {
  const std::string_view text = read_manifest(file.text());
  const Json manifest = parse_json(text);
  const std::vector<MappedFile> blobs = read_blobs(file, sizeof(Header) + text.size(), manifest.at("blobs"));
  Blueprint blueprint = read_method(manifest, blobs);
  if (const auto others = manifest.find("other_methods"); others != manifest.end()) {
    for (const Json& other : *others) blueprint.other_methods.push_back(read_method(other, blobs));
  }
  return blueprint;
}

}  // namespace

void require_weights_unchanged(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (node.prim == Prim::Constant) require_unchanged(node.as<ConstantAttr>().tensor.data);
  }
  for (const Graph& other : graph.alternatives) require_weights_unchanged(other);
}

void write_engine_file(const Blueprint& blueprint, const std::function<void(std::string_view)>& write) {
  require_weights_unchanged(blueprint.graph);
  for (const Blueprint& other : blueprint.other_methods) require_weights_unchanged(other.graph);
  BlobList blobs;
  const std::string manifest = make_manifest(blueprint, blobs);
  Header header{{}, kVersion, sizeof(Header) + manifest.size(), manifest.size(), {}};
  for (const std::string_view blob : blobs.all()) header.file_bytes += padding_after(header.file_bytes) + blob.size();
  std::ranges::copy(kMagic, header.magic.begin());
  std::ranges::copy(checksum_of(header, manifest), header.checksum.begin());

  size_t position = 0;
  const auto append = [&](std::string_view bytes) {
    if (!bytes.empty()) write(bytes);
    position += bytes.size();
  };
  append(header.text());
  append(manifest);
  for (const std::string_view blob : blobs.all()) {
    append(std::string(padding_after(position), '\0'));
    append(blob);
  }
}

void save_engine_file(const Blueprint& blueprint, const std::filesystem::path& path) {
  write_atomically(
      path, [&](std::ostream& out) { write_engine_file(blueprint, [&](std::string_view bytes) { out << bytes; }); });
}

Blueprint read_engine_file(const MappedFile& file, std::string_view name) {
  try {
    return read_blueprint(file);
  } catch (const Error& error) {
    const bool lacks_plugin = error.kind() == ErrorKind::Unavailable;
    fail(lacks_plugin ? error.kind() : ErrorKind::BadFile, "cannot load {}: {}", name, error.what());
  } catch (const Json::exception& error) {
    fail(ErrorKind::BadFile, "cannot load {}: its manifest is not valid: {}", name, error.what());
  }
}

}  // namespace cupola
