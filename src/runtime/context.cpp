#include "runtime/context.hpp"

#include <algorithm>

#include "ir/error.hpp"

namespace cupola {
namespace {

constexpr size_t kSlotAlignment = 16;
constexpr size_t kStagingAlignment = 256;

// A block that has been outgrown once gets room to spare, so that slowly rising sizes do not allocate on every call.
size_t grown(size_t had, size_t needed) { return std::max(needed, had + had / 4); }

bool repeats_elements(const TensorRef& tensor) {
  for (int axis = 0; tensor.strides != nullptr && axis < tensor.ndim; ++axis) {
    if (tensor.strides[axis] == 0 && tensor.shape[axis] > 1) return true;
  }
  return false;
}

}  // namespace

Context::Context(const Plan& plan, const Signature& signature, Backend& backend, std::span<const Memory> state)
    : plan_(plan),
      backend_(backend),
      input_addresses_(signature.inputs().size()),
      output_addresses_(signature.outputs().size()),
      queue_(backend.make_queue()) {
  for (const Memory& buffer : state) input_addresses_.push_back(buffer.get());
  for (size_t i = 0; i < signature.inputs().size(); ++i) {
    externals_.push_back({&signature.inputs()[i], false, &input_addresses_[i]});
  }
  for (size_t i = 0; i < signature.outputs().size(); ++i) {
    externals_.push_back({&signature.outputs()[i], true, &output_addresses_[i]});
  }
}

void Context::run(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs, Sizes sizes, Stream stream) {
  const size_t staging_bytes = place(inputs, outputs);
  captured_ = !queue_->begin(stream);
  last_stream_ = stream;
  try {
    enqueue(staging_bytes, sizes, stream);
  } catch (...) {
    // Some work may be queued already, and the next call must wait for it.
    queue_->end(stream);
    throw;
  }
  queue_->end(stream);
}

void Context::wait() {
  queue_->begin(nullptr);
  queue_->end(nullptr);
  backend_.synchronize(nullptr);
}

// Decides which tensors the kernels can use where they lie, and returns the room that the others need.
size_t Context::place(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs) {
  size_t staging_bytes = 0;
  for (size_t i = 0; i < externals_.size(); ++i) {
    External& external = externals_[i];
    const TensorRef& tensor = external.is_output ? outputs[i - inputs.size()] : inputs[i];
    const std::string& label = external.port->label;
    external.tensor = &tensor;
    external.footprint = footprint_of(tensor, external.port->order);
    *external.address = address_of(tensor);
    const auto address = reinterpret_cast<uintptr_t>(*external.address);
    const bool empty = external.footprint.bytes == 0;
    // An empty tensor may have a null pointer, and a kernel is better off with a real one.
    external.staged = empty || !external.footprint.dense || address % kSlotAlignment != 0;
    if (!empty && tensor.data == nullptr) fail(ErrorKind::InvalidArgument, "{}: its data pointer is null", label);
    if (external.staged && !empty) {
      if (address % size_of(external.port->dtype) != 0) {
        fail(ErrorKind::InvalidArgument, "{}: its address is not a multiple of its element's size", label);
      }
      if (external.is_written() && repeats_elements(tensor)) {
        fail(ErrorKind::InvalidArgument, "{} is written, but several of its elements share one address", label);
      }
    }
    for (size_t earlier = 0; earlier < i; ++earlier) {
      if (external.footprint.meets(externals_[earlier].footprint)) separate(external, externals_[earlier]);
    }
    if (!external.staged) continue;
    external.offset = staging_bytes;
    staging_bytes += (external.footprint.bytes / kStagingAlignment + 1) * kStagingAlignment;
  }
  return staging_bytes;
}

void Context::separate(External& later, const External& earlier) {
  if (!later.is_written() && !earlier.is_written()) return;
  if (later.is_output && !earlier.is_written()) {
    later.staged = true;
    return;
  }
  // The graph holds the two apart, so it could not show a write to one through the other, as PyTorch would.
  if (may_share_memory(*later.tensor, *earlier.tensor)) {
    fail(ErrorKind::InvalidArgument, "{} and {} share memory, and the model writes to {}", earlier.port->label,
         later.port->label, (earlier.is_written() ? earlier : later).port->label);
  }
}

void Context::enqueue(size_t staging_bytes, Sizes sizes, Stream stream) {
  if (staging_bytes > staging_.bytes) {
    const size_t bytes = grown(staging_.bytes, staging_bytes);
    release(staging_, stream);
    staging_ = {backend_.allocate(bytes), bytes};
  }
  for (const External& external : externals_) {
    if (external.staged) *external.address = static_cast<std::byte*>(staging_.memory.get()) + external.offset;
  }
  const Prepared& prepared = prepare(sizes, stream);
  if (staging_bytes > 0) copy_staged(Direction::In, stream);
  prepared.sequence->run(prepared.binding.launches(), stream);
  if (staging_bytes > 0) copy_staged(Direction::Out, stream);
}

Context::Prepared& Context::prepare(Sizes sizes, Stream stream) {
  const auto found =
      std::ranges::find_if(prepared_, [&](const auto& entry) { return std::ranges::equal(entry->sizes, sizes); });
  if (found != prepared_.end()) {
    std::rotate(prepared_.begin(), found, found + 1);
    prepared_.front()->binding.set_externals(input_addresses_, output_addresses_);
    return *prepared_.front();
  }

  auto entry = std::make_unique<Prepared>(Prepared{{sizes.begin(), sizes.end()}, plan_.bind(sizes), nullptr});
  if (const size_t needed = std::max<size_t>(entry->binding.arena_bytes(), 1); needed > arena_.bytes) {
    const size_t bytes = grown(arena_.bytes, needed);
    release(arena_, stream);
    prepared_.clear();
    arena_ = {backend_.allocate(bytes), bytes};
  }
  entry->binding.set_arena(arena_.memory.get());
  entry->binding.set_externals(input_addresses_, output_addresses_);
  entry->sequence = queue_->prepare(entry->binding.launches(), entry->sizes);
  if (prepared_.size() == kMostPreparedSizes) prepared_.pop_back();
  return **prepared_.insert(prepared_.begin(), std::move(entry));
}

// Earlier calls may still be using the block. `stream` follows them, but cannot be waited for while it is captured.
void Context::release(Block& block, Stream stream) {
  if (block.memory && captured_) retired_.push_back(block.memory);
  if (block.memory && !captured_) backend_.synchronize(stream);
  block = {};
}

void Context::copy_staged(Direction direction, Stream stream) {
  for (const External& external : externals_) {
    const bool wanted = direction == Direction::In ? !external.is_output : external.is_written();
    if (!wanted || !external.staged || external.footprint.bytes == 0) continue;
    const TensorRef& tensor = *external.tensor;
    const auto shape = shape_of(tensor);
    dense_strides_.resize(shape.size());
    given_strides_.resize(shape.size());
    fill_dense_strides(shape, external.port->order, dense_strides_);
    fill_strides(tensor, given_strides_);
    const StridedMemory ours{*external.address, dense_strides_}, theirs{address_of(tensor), given_strides_};
    const bool in = direction == Direction::In;
    backend_.copy(in ? ours : theirs, in ? theirs : ours, shape, size_of(external.port->dtype), stream);
  }
}

}  // namespace cupola
