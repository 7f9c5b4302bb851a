// A .pt2 archive: one folder that holds models/<name>.json, and raw weights and constants, each with an index.
#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "import/export_schema.hpp"
#include "import/exported_program.hpp"
#include "import/zip_archive.hpp"
#include "ir/error.hpp"
#include "platform/formats.hpp"
#include "platform/json.hpp"

namespace cupola::aten {
namespace {

using nlohmann::json;

constexpr uintptr_t kTensorAlignment = 64;

struct StridedTensor {
  DType dtype;
  std::vector<int64_t> shape, strides;
  int64_t offset;

  ByteRange bytes_in(const MappedFile& storage) const {
    if (std::ranges::count(shape, 0) > 0) return {};
    int64_t end = offset + 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) end += (shape[axis] - 1) * strides[axis];
    const auto base = reinterpret_cast<uintptr_t>(storage.data.get());
    return {base + offset * size_of(dtype), base + end * size_of(dtype)};
  }
};

StridedTensor read_geometry(const json& meta, const std::string& name, size_t bytes) {
  StridedTensor tensor{dtype_of_tensor(meta, name), {}, {}, hint_of(meta.at("storage_offset")).value_or(-1)};
  // In floating point, so that sizes from a damaged file cannot overflow.
  double last = static_cast<double>(tensor.offset), count = 1;
  bool valid = tensor.offset >= 0;
  for (size_t axis = 0; axis < meta.at("sizes").size(); ++axis) {
    const int64_t size = tensor.shape.emplace_back(hint_of(meta["sizes"].at(axis)).value_or(-1));
    const int64_t stride = hint_of(meta.at("strides").at(axis)).value_or(-1);
    tensor.strides.push_back(size > 1 ? stride : 0);
    valid = valid && stride >= 0;
    last += (static_cast<double>(size) - 1) * static_cast<double>(stride);
    count *= static_cast<double>(size);
  }
  const size_t stored = bytes / size_of(tensor.dtype);
  if (!valid || !is_sane_shape(tensor.shape) || (count > 0 && last >= static_cast<double>(stored))) {
    fail(ErrorKind::BadFile, "tensor '{}' does not fit the {} bytes stored for it", name, bytes);
  }
  return tensor;
}

Tensor copy_to_dense(const StridedTensor& source, const std::byte* storage) {
  const Tensor dense = Tensor::allocate(source.dtype, source.shape);
  const size_t width = size_of(source.dtype);
  std::vector<int64_t> position(source.shape.size());
  int64_t from = source.offset;
  for (int64_t to = 0, count = dense.count(); to < count; ++to) {
    std::memcpy(dense.data.get() + to * width, storage + from * width, width);
    for (size_t axis = position.size(); axis-- > 0;) {
      from += source.strides[axis];
      if (++position[axis] < source.shape[axis]) break;
      from -= source.strides[axis] * std::exchange(position[axis], 0);
    }
  }
  return dense;
}

class Pt2Reader {
 public:
  explicit Pt2Reader(const Members& members) {
    uint64_t bytes = 0;
    for (const auto& [path, member] : members) {
      members_.emplace(path.substr(path.find('/') + 1), member);
      bytes += member.size;
    }
    room_for_copies_ = expansion_limit(bytes);
  }

  Program read() {
    if (members_.contains("data.pkl")) {
      fail(ErrorKind::BadFile, "it is {}, not a program saved by torch.export.save",
           members_.contains("constants.pkl") ? "a TorchScript module" : "a checkpoint written by torch.save");
    }
    if (!members_.contains("archive_format") || member("archive_format").text() != "pt2") {
      fail(ErrorKind::BadFile, "it is not a program saved by torch.export.save in PyTorch 2.11 or newer");
    }
    if (members_.contains("byteorder") && member("byteorder").text() != "little") {
      fail(ErrorKind::Unsupported, "it was written on a big-endian machine");
    }
    const std::string model = model_name();
    read_tensors("data/weights/", model + "_weights_config.json");
    read_tensors("data/constants/", model + "_constants_config.json");
    Program program = read_exported_program(member("models/" + model + ".json").text(), tensors_);
    for (Weight& weight : program.weights) weight.source = sources_[weight.name];
    return program;
  }

 private:
  const MappedFile& member(const std::string& name) const {
    const auto found = members_.find(name);
    if (found == members_.end()) fail(ErrorKind::BadFile, "it lacks '{}'", name);
    return found->second;
  }

  std::string model_name() const {
    if (members_.contains("models/model.json")) return "model";
    constexpr std::string_view kFolder = "models/", kEnding = ".json";
    std::vector<std::string> names;
    for (const auto& [path, member] : members_) {
      if (path.starts_with(kFolder) && path.ends_with(kEnding)) {
        names.push_back(path.substr(kFolder.size(), path.size() - kFolder.size() - kEnding.size()));
      }
    }
    if (names.size() != 1) fail(ErrorKind::BadFile, "it holds {} exported programs, not one", names.size());
    return names[0];
  }

  Tensor read_tensor(const json& meta, const StridedTensor& source, const MappedFile& storage, std::string_view name) {
    const auto order = read_tensor_type(meta)->order;
    const bool aligned = reinterpret_cast<uintptr_t>(storage.data.get()) % kTensorAlignment == 0;
    Tensor in_place{source.dtype, source.shape, storage.data};
    if (aligned && order && std::is_sorted(order->begin(), order->end())) return in_place;
    if (in_place.bytes() > room_for_copies_) {
      fail(ErrorKind::Unsupported,
           "tensor '{}' is a view that expands to {} bytes, past the limit: call .contiguous() on it before exporting",
           name, in_place.bytes());
    }
    room_for_copies_ -= in_place.bytes();
    return copy_to_dense(source, storage.data.get());
  }

  void read_tensors(const std::string& folder, const std::string& index_name) {
    const json index = parse_json(member(folder + index_name).text());
    std::map<std::string, Tensor> views;  // so that tied weights share one copy
    for (const auto& [name, entry] : index.at("config").items()) {
      if (entry.at("use_pickle").get<bool>()) {
        fail(ErrorKind::Unsupported, "'{}' is a pickled object, and Cupola never unpickles", name);
      }
      const std::string path = folder + entry.at("path_name").get<std::string>();
      const json& meta = entry.at("tensor_meta");
      // The graph says whether this is a fault, or a weight that only PyTorch can use.
      if (!read_tensor_type(meta)) continue;
      const auto [view, is_new] = views.try_emplace(path + meta.dump());
      const StridedTensor source = read_geometry(meta, name, member(path).size);
      if (is_new) view->second = read_tensor(meta, source, member(path), name);
      sources_[name] = source.bytes_in(member(path));
      tensors_[name] = view->second;
    }
  }

  Members members_;
  uint64_t room_for_copies_ = 0;
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, ByteRange> sources_;
};

}  // namespace

Program read_pt2(const std::filesystem::path& path) {
  const std::string name = to_utf8(path);
  return read_pt2(read_zip(map_file(path), name), name);
}

Program read_pt2(const Members& members, std::string_view name) {
  try {
    return Pt2Reader(members).read();
  } catch (const json::exception& error) {
    fail(ErrorKind::BadFile, "cannot read '{}': an index of its tensors is malformed: {}", name, error.what());
  } catch (const Error& error) {
    fail(error.kind(), "cannot read '{}': {}", name, error.what());
  }
}

}  // namespace cupola::aten
