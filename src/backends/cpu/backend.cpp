#include "backends/cpu/backend.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <new>
#include <utility>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/onednn_product.hpp"
#include "backends/cpu/plugin_kernel.hpp"
#include "backends/cpu/winograd.hpp"
#include "ir/error.hpp"
#include "platform/cache.hpp"
#include "platform/pages.hpp"
#include "platform/parallel.hpp"
#include "platform/stopwatch.hpp"

namespace cupola::cpu {
namespace {

Memory allocate_aligned(size_t bytes) {
  constexpr std::align_val_t kAlignment{256};
  void* data = operator new(std::max<size_t>(bytes, 1), kAlignment, std::nothrow);
  if (!data) fail(ErrorKind::OutOfMemory, "cannot allocate {} bytes of host memory", bytes);
  prefer_large_pages(data, bytes);
  return {data, [](void* held) { operator delete(held, kAlignment); }};
}

// A kernel that needs nothing but its group.
class PlainKernel final : public CpuKernel {
 public:
  using MakeJob = std::unique_ptr<Job> (*)(const Group&, Sizes);

  PlainKernel(Group group, MakeJob make_job) : group_(std::move(group)), make_job_(make_job) {}
  std::unique_ptr<Job> bind(Sizes sizes) const override { return make_job_(group_, sizes); }

 private:
  Group group_;
  MakeJob make_job_;
};

// What the jobs of one queue share.
class Executor {
 public:
  void run(const Job& job, void* const* slots, void* workspace, const void* next_weights = nullptr,
           bool backwards = false) {
    // A page apart, or each core's prefetcher would take the lines that its neighbour is writing.
    constexpr int64_t kPage = 4096;
    const auto bytes = static_cast<int64_t>(job.scratch_bytes());
    if (const auto stride = static_cast<size_t>(round_up(bytes, kPage) + kPage);
        bytes > 0 && stride > scratch_stride_) {
      scratch_ = allocate_aligned(stride * thread_count());
      scratch_stride_ = stride;
    }
    job.run({slots, static_cast<std::byte*>(workspace), static_cast<std::byte*>(scratch_.get()), scratch_stride_,
             &index_error_, next_weights, backwards});
  }
  bool take_index_error() { return index_error_.exchange(false); }

 private:
  Memory scratch_;
  size_t scratch_stride_ = 0;
  std::atomic<bool> index_error_{false};
};

class CpuSequence final : public Sequence {
 public:
  CpuSequence(std::shared_ptr<Executor> executor, std::span<const Launch> launches, Sizes sizes)
      : executor_(std::move(executor)) {
    for (const Launch& launch : launches) {
      std::unique_ptr<Job>& job = job_of_[launch.kernel];
      if (!job) job = static_cast<const CpuKernel*>(launch.kernel)->bind(sizes);
      jobs_.push_back(job.get());
    }
  }

  void run(std::span<const Launch> launches, Stream /*stream*/) override {
    const auto weights_of = [&](size_t i) -> const void* {
      const int slot = i < jobs_.size() ? jobs_[i]->weights_slot() : -1;
      return slot < 0 ? nullptr : launches[i].slots[slot];
    };
    const void* last_read = nullptr;
    bool backwards = false;
    for (size_t i = 0; i < jobs_.size(); ++i) {
      if (const void* weights = weights_of(i)) backwards = std::exchange(last_read, weights) == weights && !backwards;
      executor_->run(*jobs_[i], launches[i].slots.data(), launches[i].workspace, weights_of(i + 1), backwards);
    }
  }

 private:
  std::shared_ptr<Executor> executor_;
  std::map<const Kernel*, std::unique_ptr<Job>> job_of_;
  std::vector<const Job*> jobs_;
};

class CpuQueue final : public Queue {
 public:
  bool begin(Stream /*stream*/) override { return true; }
  void end(Stream /*stream*/) override {}
  std::unique_ptr<Sequence> prepare(std::span<const Launch> launches, Sizes sizes) override {
    return std::make_unique<CpuSequence>(executor_, launches, sizes);
  }
  bool take_index_error() override { return executor_->take_index_error(); }

 private:
  std::shared_ptr<Executor> executor_ = std::make_shared<Executor>();
};

// The least of a few runs, since other processes only ever add to a time.
std::vector<double> least_seconds(std::span<const std::span<const Launch>> pieces, Sizes sizes, double budget) {
  CpuQueue queue;
  std::vector<std::unique_ptr<Sequence>> sequences;
  for (const auto piece : pieces) sequences.push_back(queue.prepare(piece, sizes));
  std::vector<double> least(pieces.size(), std::numeric_limits<double>::infinity());
  const Stopwatch spent;
  for (int run = 0; run < 2 || (run < 10 && spent.seconds() < budget); ++run) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Stopwatch stopwatch;
      sequences[i]->run(pieces[i], nullptr);
      least[i] = std::min(least[i], stopwatch.seconds());
    }
  }
  return least;
}

class CpuBackend final : public Backend {
 public:
  std::string name() const override { return "cpu"; }
  std::string fingerprint() const override { return fmt::format("cpu {}", vector_routines().instruction_set); }
  Target target() const override { return {}; }
  bool is_asynchronous() const override { return false; }
  bool uses_host_memory() const override { return true; }

  // Each kind of group has one kernel, which adapts to its sizes, and only Winograd's method and oneDNN compete with
  // it.
  std::vector<Tactic> tactics(const Group& group, Sizes hints) override {
    const auto plain = [&group](const char* name, PlainKernel::MakeJob make_job) -> std::vector<Tactic> {
      return {{name, [&group, make_job] { return std::make_shared<PlainKernel>(group, make_job); }}};
    };
    if (std::holds_alternative<std::monostate>(group.core)) {
      return {{"loops", [&group] { return make_loop_kernel(group); }}};
    }
    if (std::holds_alternative<AttentionCore>(group.core)) return plain("attention", make_attention_job);
    if (std::holds_alternative<ScanCore>(group.core)) return plain("scan", make_scan_job);
    if (std::holds_alternative<SortCore>(group.core)) return plain("sort", make_sort_job);
    if (std::holds_alternative<PluginCore>(group.core)) return {plugin_tactic(group)};
    const bool in_floats =
        is_narrow(group) || compute_type(group.slots[operands_of(group.core)[0]->slot].dtype) == DType::F32;
    std::vector<Tactic> tactics = {
        {in_floats ? "packed" : "loops", [&group, in_floats]() -> std::shared_ptr<const Kernel> {
           if (auto kernel = in_floats ? make_product_kernel(group) : nullptr) return kernel;
           return std::make_shared<PlainKernel>(as_loops(group), make_loop_job);
         }}};
    if (auto winograd = winograd_tactic(group, hints)) tactics.push_back(std::move(*winograd));
    if (auto library = onednn_tactic(group, hints)) tactics.push_back(std::move(*library));
    return tactics;
  }

  std::unique_ptr<Queue> make_queue() override { return std::make_unique<CpuQueue>(); }

  double time(std::span<const Launch> launches, Sizes sizes) override {
    return least_seconds(std::span(&launches, 1), sizes, 0.01)[0];
  }
  std::vector<double> time_pieces(std::span<const std::span<const Launch>> pieces, Sizes sizes) override {
    return least_seconds(pieces, sizes, 1);
  }

  Memory allocate(size_t bytes) override { return allocate_aligned(bytes); }
  void upload(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void download(void* to, const void* from, size_t bytes) override { upload(to, from, bytes); }

  void copy(StridedMemory to, StridedMemory from, std::span<const int64_t> shape, size_t element_bytes,
            Stream /*stream*/) override {
    // A tensor that is mapped from a file may start at any byte. The bytes of an element are then an axis.
    const uintptr_t starts = reinterpret_cast<uintptr_t>(to.data) | reinterpret_cast<uintptr_t>(from.data);
    const size_t unit = starts % element_bytes == 0 ? element_bytes : 1;
    const auto units = static_cast<int64_t>(element_bytes / unit);
    const DType bits = unit == 1 ? DType::U8 : unit == 2 ? DType::I16 : unit == 4 ? DType::I32 : DType::I64;
    const auto window = [&](const StridedMemory& memory) {
      Window result{0, bits, 0, {shape.begin(), shape.end()}, {}};
      for (const int64_t stride : memory.strides) result.strides.push_back(stride * units);
      if (units > 1) {
        result.shape.push_back(units);
        result.strides.push_back(1);
      }
      return result;
    };
    void* const slots[] = {to.data, from.data};
    Executor().run(*make_copy_job(window(to), window(from)), slots, nullptr);
  }

  void synchronize(Stream /*stream*/) override {}

  std::vector<uint64_t> hash_pieces(std::span<const Bytes> pieces, Stream /*stream*/,
                                    const std::function<void()>& meanwhile) override {
    std::vector<uint64_t> hashes(pieces.size());
    parallel_for(std::ssize(pieces),
                 [&](int64_t piece, int /*thread*/) { hashes[piece] = hash_number(pieces[piece]); });
    meanwhile();
    return hashes;
  }
};

}  // namespace

std::shared_ptr<Backend> make_backend() { return std::make_shared<CpuBackend>(); }

}  // namespace cupola::cpu
