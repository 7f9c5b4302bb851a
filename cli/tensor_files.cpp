#include "tensor_files.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <ostream>

#include "commands.hpp"
#include "platform/files.hpp"
#include "platform/formats.hpp"
#include "platform/json.hpp"

namespace cupola::cli {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kLargestHeader = 100'000'000;  // safetensors' own limit

struct TypeNames {
  std::string_view torch, numpy, safetensors;
};
constexpr std::array<TypeNames, 11> kTypes = {{{"bool", "b1", "BOOL"},
                                               {"uint8", "u1", "U8"},
                                               {"int8", "i1", "I8"},
                                               {"int16", "i2", "I16"},
                                               {"int32", "i4", "I32"},
                                               {"int64", "i8", "I64"},
                                               {"float8_e4m3fn", "", "F8_E4M3"},
                                               {"float16", "f2", "F16"},
                                               {"bfloat16", "", "BF16"},
                                               {"float32", "f4", "F32"},
                                               {"float64", "f8", "F64"}}};

const TypeNames& names_of(cupola_dtype dtype) {
  return *std::ranges::find(kTypes, std::string_view(cupola_dtype_name(dtype)), &TypeNames::torch);
}

cupola_dtype dtype_called(std::string_view name, std::string_view TypeNames::*column) {
  const auto found = std::ranges::find(kTypes, name, column);
  if (name.empty() || found == kTypes.end()) fail("its element type '{}' is not supported", name);
  return dtype(std::string(found->torch));
}

std::string_view take(std::string_view& rest, uint64_t bytes) {
  if (bytes > rest.size()) fail("it is truncated");
  const std::string_view taken = rest.substr(0, bytes);
  rest.remove_prefix(bytes);
  return taken;
}

// Both formats give a little-endian length and then that much text.
std::string_view take_header(std::string_view& rest, size_t length_bytes) {
  const std::string_view digits = take(rest, length_bytes);
  uint64_t length = 0;
  for (size_t i = length_bytes; i-- > 0;) length = length << 8U | static_cast<unsigned char>(digits[i]);
  if (length > kLargestHeader) fail("its header is too large");
  return take(rest, length);
}

std::string with_length(const std::string& header, size_t length_bytes) {
  std::string digits;
  for (size_t i = 0; i < length_bytes; ++i) digits += static_cast<char>(uint64_t{header.size()} >> (8 * i));
  return digits + header;
}

void fill(HostTensor& tensor, std::string_view data) {
  if (!is_sane_shape(tensor.shape)) fail("it has a negative size, over 64 axes or over 2^50 elements");
  uint64_t bytes = tensor.dtype.bits / 8;
  for (const int64_t size : tensor.shape) bytes *= size;
  if (bytes != data.size()) {
    fail("it is truncated or damaged: the shape needs {} bytes, and there are {}", bytes, data.size());
  }
  tensor.bytes = data;
}

// The header is a Python literal, which differs from JSON in its quotes, tuples, capitals and trailing commas.
Json parse_python_literal(std::string_view text) {
  std::string json;
  for (const char letter : text) {
    if (letter == ' ' || letter == 'L') continue;
    if ((letter == ')' || letter == '}') && json.ends_with(',')) json.pop_back();
    const size_t special = std::string_view("'()TF").find(letter);
    json += special == std::string_view::npos ? letter : "\"[]tf"[special];
  }
  return parse_json(json);
}

HostTensor read_npy(std::string_view rest) {
  take(rest, kNpyMagic.size());
  const int version = static_cast<unsigned char>(take(rest, 2).front());
  if (version < 1 || version > 3) fail("its format version, {}, is not known", version);
  const Json header = parse_python_literal(take_header(rest, version == 1 ? 2 : 4));
  if (!header.at("descr").is_string()) fail("it holds a structured array");
  const std::string type = header.at("descr");
  if (type.ends_with('O')) fail("it holds Python objects, which are never unpickled");
  HostTensor tensor{"", dtype_called(type.substr(type.empty() ? 0 : 1), &TypeNames::numpy), header.at("shape")};
  tensor.column_major = header.at("fortran_order");
  fill(tensor, rest);
  if (type.starts_with('>')) {
    const int width = tensor.dtype.bits / 8;
    for (auto first = tensor.bytes.begin(); first != tensor.bytes.end(); first += width) {
      std::reverse(first, first + width);
    }
  }
  return tensor;
}

std::vector<HostTensor> read_safetensors(std::string_view rest) {
  const Json header = parse_json(take_header(rest, sizeof(uint64_t)));
  std::vector<HostTensor> tensors;
  size_t unclaimed = rest.size();
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    HostTensor tensor{name, dtype_called(entry.at("dtype").get<std::string>(), &TypeNames::safetensors),
                      entry.at("shape")};
    const uint64_t begin = entry.at("data_offsets").at(0), end = entry.at("data_offsets").at(1);
    if (begin > end || end > rest.size()) fail("it is truncated or damaged: '{}' runs past its end", name);
    // Tensors that overlap could be copied again and again.
    if (end - begin > unclaimed) fail("it is damaged: its tensors overlap");
    unclaimed -= end - begin;
    fill(tensor, rest.substr(begin, end - begin));
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

}  // namespace

std::vector<HostTensor> read_tensors(const std::filesystem::path& path) {
  return parse_tensors(map_file(path).text(), to_utf8(path));
}

std::vector<HostTensor> parse_tensors(std::string_view file, std::string_view name) {
  try {
    if (file.starts_with(kNpyMagic)) return {read_npy(file)};
    if (file.size() > sizeof(uint64_t) && file[sizeof(uint64_t)] == '{') return read_safetensors(file);
    const std::string_view kind = kind_of_file(file);
    fail("it is neither a .npy nor a safetensors file{}{}", kind.empty() ? "" : "; it is ", kind);
  } catch (const Json::exception& error) {
    fail("cannot read '{}': its header is damaged: {}", name, error.what());
  } catch (const std::runtime_error& error) {
    fail("cannot read '{}': {}", name, error.what());
  }
}

bool numpy_has(cupola_dtype dtype) { return !names_of(dtype).numpy.empty(); }

HostTensor converted(HostTensor tensor, cupola_dtype dtype) {
  const size_t count = tensor.bytes.size() / (tensor.dtype.bits / 8);
  std::string bytes(count * (dtype.bits / 8), '\0');
  check(cupola_convert(bytes.data(), dtype, tensor.bytes.data(), tensor.dtype, count));
  tensor.bytes = std::move(bytes);
  tensor.dtype = dtype;
  return tensor;
}

void write_npy(const std::filesystem::path& path, const HostTensor& tensor) {
  constexpr size_t kPrefixBytes = 10, kAlignment = 64;
  if (!numpy_has(tensor.dtype)) return write_npy(path, converted(tensor, dtype("float32")));
  std::string sizes;
  for (const int64_t size : tensor.shape) sizes += fmt::format("{}, ", size);
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({})}}",
                                   tensor.dtype.bits == 8 ? '|' : '<', names_of(tensor.dtype).numpy, sizes);
  header.append(kAlignment - 1 - (kPrefixBytes + header.size()) % kAlignment, ' ').append("\n");
  write_atomically(
      path, [&](std::ostream& out) { out << kNpyMagic << '\1' << '\0' << with_length(header, 2) << tensor.bytes; });
}

void write_safetensors(const std::filesystem::path& path, const std::vector<HostTensor>& tensors) {
  // With the widest types first, every tensor is aligned to its element.
  std::vector<const HostTensor*> ordered;
  ordered.reserve(tensors.size());
  for (const HostTensor& tensor : tensors) ordered.push_back(&tensor);
  std::ranges::stable_sort(ordered, std::greater(), [](const HostTensor* tensor) { return tensor->dtype.bits; });
  Json index = Json::object();
  size_t offset = 0;
  for (const HostTensor* tensor : ordered) {
    if (index.contains(tensor->name)) fail("two outputs are named '{}'; write .npy files instead", tensor->name);
    Json& entry = index[tensor->name];
    entry["dtype"] = names_of(tensor->dtype).safetensors;
    entry["shape"] = tensor->shape;
    entry["data_offsets"] = {offset, offset + tensor->bytes.size()};
    offset += tensor->bytes.size();
  }
  std::string header = index.dump();
  header.append(sizeof(uint64_t) - header.size() % sizeof(uint64_t), ' ');
  write_atomically(path, [&](std::ostream& out) {
    out << with_length(header, sizeof(uint64_t));
    for (const HostTensor* tensor : ordered) out << tensor->bytes;
  });
}

}  // namespace cupola::cli
