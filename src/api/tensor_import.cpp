#include "api/tensor_import.hpp"

#include <algorithm>
#include <tuple>
#include <vector>

#include "api/support.hpp"
#include "ir/rounding.hpp"
#include "platform/pages.hpp"
#include "platform/parallel.hpp"

namespace cupola::api {
namespace {

constexpr uintptr_t kTensorAlignment = 64;
constexpr int64_t kLeastPageableBytes = int64_t{1} << 30;

DType check_tensor(const char* name, const TensorRef& given) {
  const auto require = [&](bool holds, std::string_view fault) {
    if (!holds) fail(ErrorKind::InvalidArgument, "tensor '{}' {}", name, fault);
  };
  require(same_device(given.device, kHost) || given.device.type == CUPOLA_DEVICE_CUDA,
          "must be in host memory or on a CUDA device");
  require(given.ndim == 0 || (given.ndim > 0 && given.shape != nullptr), "has no shape");
  require(std::ranges::all_of(shape_of(given), [](int64_t size) { return size >= 0; }), "has a negative size");
  const auto dtype = internal_dtype(given.dtype);
  if (!dtype) fail(ErrorKind::Unsupported, "tensor '{}' has the unsupported {}", name, dtype_name(given.dtype));
  require(given.data != nullptr || footprint_of(given, {}).bytes == 0, "has a null data pointer");
  return *dtype;
}

std::vector<int64_t> strides_of(const TensorRef& given) {
  std::vector<int64_t> strides(static_cast<size_t>(given.ndim));
  fill_strides(given, strides);
  return strides;
}

struct Copy {
  const TensorRef* source;
  Tensor tensor;
  std::vector<Tensor*> takers;
};

// An engine keeps these copies only to save and refit. So a large model's lie in a file, as a loaded engine's do.
void allocate(std::span<Copy> copies) {
  const auto room_for = [](const Copy& copy) {
    return round_up(static_cast<int64_t>(copy.tensor.bytes()), kTensorAlignment);
  };
  int64_t total = 0;
  for (const Copy& copy : copies) total += room_for(copy);
  const std::shared_ptr<std::byte> file = total >= kLeastPageableBytes ? allocate_pageable(total) : nullptr;
  int64_t offset = 0;
  for (Copy& copy : copies) {
    Tensor& tensor = copy.tensor;
    tensor.data = file ? std::shared_ptr<std::byte>(file, file.get() + offset)
                       : Tensor::allocate(tensor.dtype, tensor.shape).data;
    if (!file) prefer_large_pages(tensor.data.get(), tensor.bytes());
    offset += room_for(copy);
  }
}

// A GPU's driver copies one tensor at a time, and would spend most of that on the first touch of new pages.
void touch_pages(std::span<const Copy> copies) {
  constexpr size_t kPage = 4096, kPiece = size_t{2} << 20;
  std::vector<std::span<std::byte>> pieces;
  for (const Copy& copy : copies) {
    const std::span bytes(copy.tensor.data.get(), copy.tensor.bytes());
    for (size_t at = 0; at < bytes.size(); at += kPiece)
      pieces.push_back(bytes.subspan(at, std::min(kPiece, bytes.size() - at)));
  }
  parallel_for(std::ssize(pieces), [&](int64_t i, int /*thread*/) {
    for (size_t at = 0; at < pieces[i].size(); at += kPage) pieces[i][at] = {};
  });
}

void copy_in(const Tensor& to, const TensorRef& given) {
  const Footprint footprint = footprint_of(given, {});
  std::byte* from = address_of(given);
  if (footprint.dense) return backend_for(given.device).download(to.data.get(), from, footprint.bytes);
  Tensor staged;
  if (!same_device(given.device, kHost)) {
    const size_t before = reinterpret_cast<uintptr_t>(from) - footprint.begin;  // where a stride is negative
    staged = Tensor::allocate(DType::U8, {static_cast<int64_t>(footprint.end - footprint.begin)});
    backend_for(given.device).download(staged.data.get(), from - before, staged.bytes());
    from = staged.data.get() + before;
  }
  std::vector<int64_t> dense(to.shape.size());
  fill_dense_strides(to.shape, {}, dense);
  backend_for(kHost).copy({to.data.get(), dense}, {from, strides_of(given)}, to.shape, size_of(to.dtype), nullptr);
}

}  // namespace

ImportedTensors import_tensors(std::span<const cupola_named_tensor> given, const std::shared_ptr<void>& borrowed) {
  ImportedTensors imported;
  std::map<std::tuple<std::byte*, DType, std::vector<int64_t>, std::vector<int64_t>>, size_t> known;
  std::vector<Copy> copies;
  for (const auto& [name, source] : given) {
    const auto [entry, is_new] = imported.tensors.try_emplace(required(name, "name"));
    if (!is_new) fail(ErrorKind::InvalidArgument, "two tensors are named '{}'", name);
    const DType dtype = check_tensor(name, source);
    const std::vector<int64_t> shape(shape_of(source).begin(), shape_of(source).end());
    const Footprint footprint = footprint_of(source, {});
    imported.sources[name] = {footprint.begin, footprint.end};
    if (footprint.bytes == 0) {
      entry->second = Tensor::allocate(dtype, shape);
    } else if (borrowed && same_device(source.device, kHost) && footprint.dense &&
               footprint.begin % kTensorAlignment == 0) {
      entry->second = {dtype, shape, {borrowed, address_of(source)}};
    } else {
      const auto [copy, is_first] =
          known.try_emplace({address_of(source), dtype, shape, strides_of(source)}, copies.size());
      if (is_first) copies.push_back({&source, {dtype, shape, nullptr}, {}});
      copies[copy->second].takers.push_back(&entry->second);
    }
  }
  allocate(copies);
  touch_pages(copies);
  parallel_for(std::ssize(copies), [&](int64_t i, int /*thread*/) {
    copy_in(copies[i].tensor, *copies[i].source);
    for (Tensor* taker : copies[i].takers) *taker = copies[i].tensor;
  });
  return imported;
}

NamedTensors tensors_of(const aten::Program& program) {
  NamedTensors tensors;
  for (const aten::Weight& weight : program.weights) tensors.emplace(weight.name, weight.tensor);
  return tensors;
}

void share_weights(aten::Program& program, NamedTensors& shared) {
  for (aten::Weight& weight : program.weights) {
    require_unchanged(weight.tensor.data);
    const Tensor& first = shared.emplace(weight.name, weight.tensor).first->second;
    if (have_equal_values(first, weight.tensor)) {
      weight.tensor = first;
    } else if (weight.kind != aten::Weight::Kind::Constant) {
      fail(ErrorKind::InvalidArgument, "the methods differ in '{}': export them all from one model", weight.name);
    } else {
      // Each export numbers its own literals, so one name can mean two things.
      while (!shared.emplace(weight.name += '\'', weight.tensor).second) {
      }
    }
  }
}

}  // namespace cupola::api
