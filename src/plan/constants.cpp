#include "plan/constants.hpp"

#include <algorithm>
#include <cstring>

#include "plan/arena.hpp"
#include "platform/parallel.hpp"

namespace cupola {
namespace {

// Packed copies wait on the host in batches of about this size.
constexpr size_t kStagingBytes = size_t{128} << 20;

struct Upload {
  const Tensor* tensor;
  std::optional<Packing> packing;
  size_t offset;

  size_t bytes() const { return packing ? packing->bytes : tensor->bytes(); }
};

void upload_batch(Backend& backend, std::span<const Upload> batch, std::byte* base) {
  std::vector<Tensor> sources(batch.size());
  parallel_for(std::ssize(batch), [&](int64_t i, int /*thread*/) {
    const Upload& upload = batch[i];
    sources[i] = upload.packing ? Tensor::allocate(DType::U8, {static_cast<int64_t>(upload.bytes())}) : *upload.tensor;
    if (upload.packing) upload.packing->pack(upload.tensor->data.get(), sources[i].data.get());
  });
  for (size_t i = 0; i < batch.size(); ++i) {
    if (batch[i].bytes() > 0) backend.upload(base + batch[i].offset, sources[i].data.get(), batch[i].bytes());
  }
}

void write_in_place(std::span<const Upload> uploads, std::byte* base) {
  parallel_for(std::ssize(uploads), [&](int64_t i, int /*thread*/) {
    const auto& [tensor, packing, offset] = uploads[i];
    if (packing) {
      packing->pack(tensor->data.get(), base + offset);
    } else if (tensor->bytes() > 0) {
      std::memcpy(base + offset, tensor->data.get(), tensor->bytes());
    }
  });
}

void upload_all(Backend& backend, std::span<const Upload> uploads, std::byte* base) {
  if (backend.uses_host_memory()) return write_in_place(uploads, base);
  while (!uploads.empty()) {
    size_t count = 1;
    while (count < uploads.size() && uploads[count].offset - uploads[0].offset < kStagingBytes) ++count;
    upload_batch(backend, uploads.first(count), base);
    uploads = uploads.subspan(count);
  }
}

}  // namespace

void ConstantPool::place(const Schedule& schedule, std::span<PlannedStep> steps) {
  std::vector<std::pair<std::span<const std::byte>*, Key>> uses;
  std::map<Key, size_t> missing;  // to positions in `uploads`
  std::vector<Upload> uploads;
  size_t bytes = 0;

  for (size_t id = 0; id < steps.size(); ++id) {
    const std::vector<int>& buffers = schedule.steps[id].buffers;
    steps[id].constants.assign(buffers.size(), {});
    if (!steps[id].kernel) continue;
    for (int slot = 0; slot < std::ssize(buffers); ++slot) {
      const Buffer& buffer = schedule.buffers[buffers[slot]];
      if (buffer.kind != Buffer::Kind::Constant) continue;
      const Tensor& tensor = buffer.constant;
      std::optional<Packing> packing = steps[id].kernel->packing(slot);
      if (borrows_ && !packing) {
        allocations_.push_back(tensor.data);
        steps[id].constants[slot] = {tensor.data.get(), tensor.bytes()};
        continue;
      }
      Key key{reinterpret_cast<uintptr_t>(tensor.data.get()), tensor.bytes(),
              packing ? tensor.shape : std::vector<int64_t>(), packing ? "packed " + packing->name : ""};
      if (!placed_.contains(key) && missing.emplace(key, uploads.size()).second) {
        uploads.push_back({&tensor, std::move(packing), bytes});
        bytes += align_for_device(uploads.back().bytes());
      }
      uses.emplace_back(&steps[id].constants[slot], std::move(key));
    }
  }

  if (!uploads.empty()) {
    Memory memory = backend_->allocate(std::max(bytes, kDeviceAlignment));
    auto* base = static_cast<std::byte*>(memory.get());
    upload_all(*backend_, uploads, base);
    allocations_.push_back(std::move(memory));
    bytes_ += bytes;
    for (const auto& [key, at] : missing) placed_[key] = {base + uploads[at].offset, uploads[at].bytes()};
  }
  for (const auto& [constant, key] : uses) *constant = placed_.at(key);
}

}  // namespace cupola
