#include "fuzz/readers.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "import/zip_archive.hpp"
#include "ir/error.hpp"
#include "lower/partition.hpp"
#include "platform/cache.hpp"
#include "platform/json.hpp"
#include "precision/recipe.hpp"
#include "runtime/engine_file.hpp"
#include "runtime/signature.hpp"
#include "temporary_folder.hpp"

namespace cupola::test {
namespace {

using Json = nlohmann::json;

// Stands in a seed for that many zeros, up to this limit.
constexpr size_t kLargestBlob = 1 << 16;

// Aligned as a mapping is, and with nothing after it, so that the sanitizer sees a read past its end.
MappedFile file_of(std::string_view bytes) {
  static constexpr std::align_val_t kAlignment{64};
  auto* data = static_cast<std::byte*>(operator new(bytes.size(), kAlignment));
  std::ranges::copy(std::as_bytes(std::span(bytes)), data);
  return {{data, [](std::byte* held) { operator delete(held, kAlignment); }}, bytes.size()};
}

template <class Read>
bool succeeds(const Read& read) {
  try {
    read();
    return true;
  } catch (const Error&) {
    return false;
  }
}

Json object_in(std::string_view text) {
  try {
    Json json = parse_json(text);
    return json.is_object() ? json : Json::object();
  } catch (const Json::exception&) {
    return Json::object();
  }
}

// A member's checksum may be zero, which turns its check off.
bool accepts_zip(std::string_view bytes) {
  return succeeds([&] { aten::read_zip(file_of(bytes), "the file"); });
}

// The members of a .pt2 file, past their checksums: each is text, a number of zeros, or JSON.
// What is read is also lowered, as `cupola inspect` does.
bool accepts_pt2(std::string_view bytes) {
  aten::Members members;
  const Json listed = object_in(bytes);
  for (const auto& [path, content] : listed.items()) {
    members[path] = file_of(content.is_string()            ? content.get<std::string>()
                            : content.is_number_unsigned() ? std::string(content.get<size_t>() % kLargestBlob, '\0')
                                                           : content.dump());
  }
  return succeeds([&] {
    const aten::Program program = aten::read_pt2(members, "the file");
    if (partition(program, {}).steps.empty()) lower(program);
  });
}

bool accepts_engine(std::string_view bytes) {
  return succeeds([&] {
    const Blueprint blueprint = read_engine_file(file_of(bytes), "the file");
    const Signature signature(blueprint.graph, kHost);
  });
}

// An engine's manifest, past its checksums. The file is built around it as docs/engine-file.md specifies.
bool accepts_manifest(std::string_view bytes) {
  constexpr size_t kHeaderBytes = 64, kAlignment = 64, kMostBlobs = 256;
  Json manifest = object_in(bytes);
  std::vector<std::string> blobs;
  for (Json& entry : manifest["blobs"]) {
    if (!entry.is_object() || !entry["bytes"].is_number_unsigned() || blobs.size() == kMostBlobs) break;
    entry["checksum"] = hash_text(blobs.emplace_back(entry["bytes"].get<size_t>() % kLargestBlob, '\0'));
  }
  const std::string text = manifest.dump();
  std::string body = text;
  for (const std::string& blob : blobs) body.append(-body.size() % kAlignment, '\0').append(blob);
  const std::array<uint64_t, 3> numbers = {1, kHeaderBytes + body.size(), text.size()};
  const std::string start = "\211CUPOLA\n" + std::string(reinterpret_cast<const char*>(&numbers), sizeof(numbers));
  return accepts_engine(start + hash_text(start + hash_text(text)) + body);
}

bool accepts_calibration(std::string_view bytes) {
  static const TemporaryFolder folder;
  overwrite(folder / "cache", bytes);
  return succeeds([&] { precision::report_json({}, precision::read_recipe(folder / "cache")); });
}

constexpr std::array<Reader, 9> kReaders = {{{"zip", accepts_zip},
                                             {"pt2", accepts_pt2, true},
                                             {"engine", accepts_engine},
                                             {"manifest", accepts_manifest, true},
                                             {"cache", accepts_cache_entry},
                                             {"calibration", accepts_calibration, true},
                                             {"npy", accepts_tensors},
                                             {"safetensors", accepts_tensors},
                                             {"spec", accepts_spec}}};

void gather(Json& value, Json* parent, std::vector<std::pair<Json*, Json*>>& values) {
  if (parent != nullptr) values.emplace_back(&value, parent);
  if (!value.is_structured()) return;
  for (Json& child : value) gather(child, &value, values);
}

Json awkward_value(std::mt19937& random) {
  static const Json values = Json::parse(R"([0, 1, -1, 2, 3, -2, 5, 64, 65, 65536, 2147483647, -2147483648, 4294967296,
      2305843009213693951, 4611686018427387904, 9223372036854775807, -9223372036854775808, 18446744073709551615,
      0.5, 1e300, null, true, false, "", [], {}])");
  return values[random() % values.size()];
}

}  // namespace

std::span<const Reader> readers() { return kReaders; }

std::string mutate_json(std::string_view text, std::mt19937& random,
                        const std::function<std::string(std::string)>& change_text) {
  Json root = object_in(text);
  std::vector<std::pair<Json*, Json*>> values;
  gather(root, nullptr, values);
  if (values.empty()) return change_text(std::string(text));
  const auto [value, parent] = values[random() % values.size()];
  // Another value, of the same type where one is soon found.
  const Json* other = value;
  for (int tries = 0; tries < 20 && (other == value || other->type() != value->type()); ++tries) {
    other = values[random() % values.size()].first;
  }
  const auto choice = random() % 8;
  if (choice == 0) {
    auto place = parent->begin();
    while (&*place != value) ++place;
    parent->erase(place);
  } else if (choice == 1 && parent->is_array()) {
    parent->push_back(Json(*value));
  } else if (choice <= 3) {
    *value = Json(*other);
  } else if (choice <= 6 && value->is_string()) {
    *value = change_text(value->get<std::string>());
  } else if (choice <= 5 && value->is_number_integer()) {
    *value = static_cast<int64_t>(value->get<uint64_t>() + random() % 5 - 2);
  } else {
    *value = awkward_value(random);
  }
  return root.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace cupola::test
