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

bool has_a_plugin(const Plan* plan) {
  return std::ranges::any_of(plan->schedule().steps,
                             [](const Step& step) { return std::holds_alternative<PluginCore>(step.group.core); });
}

}  // namespace

Context::Context(const Plan& plan, const Signature& signature, Backend& backend, size_t state_count)
    : plan_(plan),
      signature_(signature),
      backend_(backend),
      takes_any_element_(backend.uses_host_memory() && std::ranges::none_of(plan.branches(), has_a_plugin)),
      input_addresses_(signature.inputs().size() + state_count),
      output_addresses_(signature.outputs().size()),
      queue_(backend.make_queue()) {
  const Schedule& schedule = plan.schedule();
  std::vector<bool> seen(schedule.buffers.size());
  for (const Step& step : schedule.steps) {
    for (const int id : step.buffers) {
      const Buffer& buffer = schedule.buffers[id];
      if (buffer.kind != Buffer::Kind::Output || buffer.index < std::ssize(signature.outputs()) || seen[id]) continue;
      seen[id] = true;
      held_.push_back({&buffer, step.phase, {}});
      output_addresses_.resize(std::max<size_t>(output_addresses_.size(), buffer.index + 1));
    }
  }
  for (size_t i = 0; i < signature.inputs().size(); ++i) {
    externals_.push_back({&signature.inputs()[i], false, &input_addresses_[i]});
  }
  for (size_t i = 0; i < signature.outputs().size(); ++i) {
    externals_.push_back({&signature.outputs()[i], true, &output_addresses_[i]});
  }
}

void Context::use_state(std::span<void* const> addresses) {
  std::ranges::copy(addresses, input_addresses_.end() - std::ssize(addresses));
}

std::optional<Sizes> Context::count(std::span<const TensorRef> inputs, Sizes sizes, Stream stream) {
  sizes_.assign(sizes.begin(), sizes.end());
  int phases_run = 0;
  for (std::span<const Count> pending = plan_.schedule().counts; !pending.empty();) {
    const Count next = pending.front();
    pending = pending.subspan(1);
    if (next.phase == phases_run) {
      run_phase(phases_run++, inputs, {}, stream);
      backend_.synchronize(stream);
      if (take_index_error()) return std::nullopt;
    }
    int64_t value = 0;
    backend_.download(&value, output_addresses_[next.output], sizeof(value));
    signature_.take_count(sizes_, next.symbol, value, pending);
  }
  return sizes_;
}

void Context::run(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs, Stream stream) {
  run_phase(plan_.schedule().last_phase(), inputs, outputs, stream);
}

void Context::run_phase(int phase, std::span<const TensorRef> inputs, std::span<const TensorRef> outputs,
                        Stream stream) {
  const size_t staging_bytes = place(inputs, outputs);
  captured_ = !queue_->begin(stream);
  last_stream_ = stream;
  try {
    if (captured_ && !plan_.schedule().counts.empty()) {
      fail(ErrorKind::Unsupported,
           "a CUDA graph cannot capture a model whose sizes depend on the contents of a tensor");
    }
    enqueue(phase, staging_bytes, stream);
  } catch (...) {
    // Some work may be queued already, and the next call must wait for it.
    queue_->end(stream);
    throw;
  }
  queue_->end(stream);
}

size_t Context::device_bytes() const {
  size_t bytes = arena_.bytes + staging_.bytes;
  for (const Held& held : held_) bytes += held.block.bytes;
  return bytes;
}

void Context::wait() {
  queue_->begin(nullptr);
  queue_->end(nullptr);
  backend_.synchronize(nullptr);
}

// Decides which tensors the kernels can use where they lie, and returns the room that the others need.
size_t Context::place(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs) {
  size_t staging_bytes = 0;
  bool any_written = false;  // torch.compile passes hundreds of inputs that are only read
  for (size_t i = 0; i < externals_.size(); ++i) {
    External& external = externals_[i];
    external.staged = false;
    if (i >= inputs.size() + outputs.size()) continue;  // only the last phase has outputs
    const TensorRef& tensor = external.is_output ? outputs[i - inputs.size()] : inputs[i];
    const std::string& label = external.port->label;
    external.tensor = &tensor;
    external.footprint = footprint_of(tensor, external.port->order);
    *external.address = address_of(tensor);
    const auto address = reinterpret_cast<uintptr_t>(*external.address);
    const bool empty = external.footprint.bytes == 0;
    const size_t alignment = takes_any_element_ ? size_of(external.port->dtype) : kSlotAlignment;
    // An empty tensor may have a null pointer, and a kernel is better off with a real one.
    external.staged = empty || !external.footprint.dense || address % alignment != 0;
    if (!empty && tensor.data == nullptr) fail(ErrorKind::InvalidArgument, "{}: its data pointer is null", label);
    if (external.staged && !empty && external.is_written() && repeats_elements(tensor)) {
      fail(ErrorKind::InvalidArgument, "{} is written, but several of its elements share one address", label);
    }
    any_written = any_written || external.is_written();
    for (size_t earlier = 0; any_written && earlier < i; ++earlier) {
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

void Context::enqueue(int phase, size_t staging_bytes, Stream stream) {
  reserve(staging_, staging_bytes, stream);
  for (Held& held : held_) {
    if (held.phase != phase) continue;
    reserve(held.block, std::max<size_t>(bytes_of(*held.buffer, sizes_), 1), stream);
    output_addresses_[held.buffer->index] = held.block.memory.get();
  }
  for (const External& external : externals_) {
    if (external.staged) *external.address = static_cast<std::byte*>(staging_.memory.get()) + external.offset;
  }
  const Prepared& prepared = prepare(phase, stream);
  if (staging_bytes > 0) copy_staged(Direction::In, stream);
  prepared.sequence->run(prepared.binding.launches(), stream);
  if (staging_bytes > 0 && phase == plan_.schedule().last_phase()) copy_staged(Direction::Out, stream);
}

Context::Prepared& Context::prepare(int phase, Stream stream) {
  const auto found = std::ranges::find_if(
      prepared_, [&](const auto& entry) { return entry->phase == phase && entry->sizes == sizes_; });
  if (found != prepared_.end()) {
    std::rotate(prepared_.begin(), found, found + 1);
    prepared_.front()->binding.set_externals(input_addresses_, output_addresses_);
    return *prepared_.front();
  }

  const Plan& plan = plan_.branch(signature_.alternative_for(sizes_));
  auto entry = std::make_unique<Prepared>(Prepared{phase, sizes_, plan.bind(sizes_, phase), nullptr});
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

void Context::reserve(Block& block, size_t bytes, Stream stream) {
  if (bytes <= block.bytes) return;
  bytes = grown(block.bytes, bytes);
  release(block, stream);
  block = {backend_.allocate(bytes), bytes};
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
