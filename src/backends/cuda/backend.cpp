#include "backends/cuda/backend.hpp"

#include <set>

#include "backends/cuda/compile.hpp"
#include "backends/cuda/cublaslt_library.hpp"
#include "backends/cuda/cudnn_library.hpp"
#include "backends/cuda/digest.hpp"
#include "backends/cuda/memo.hpp"
#include "backends/cuda/nvrtc.hpp"
#include "backends/cuda/strided_copy.hpp"
#include "backends/cuda/tactics.hpp"
#include "backends/cuda/timer.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

// A kernel that knows what was compiled for it.
class BuiltKernel final : public CudaKernel {
 public:
  BuiltKernel(std::shared_ptr<const Kernel> kernel, std::vector<std::shared_ptr<const Binary>> binaries)
      : kernel_(std::static_pointer_cast<const CudaKernel>(std::move(kernel))), binaries_(std::move(binaries)) {}

  size_t workspace_bytes(Sizes sizes) const override { return kernel_->workspace_bytes(sizes); }
  std::optional<Packing> packing(int slot) const override { return kernel_->packing(slot); }
  bool may_overwrite(int written_slot, int read_slot) const override {
    return kernel_->may_overwrite(written_slot, read_slot);
  }
  bool needs_scratch() const override { return kernel_->needs_scratch(); }
  void enqueue(Launcher& launcher, const Call& call) const override { kernel_->enqueue(launcher, call); }
  bool is_capturable() const override { return kernel_->is_capturable(); }
  const std::vector<std::shared_ptr<const Binary>>& binaries() const { return binaries_; }

 private:
  std::shared_ptr<const CudaKernel> kernel_;
  std::vector<std::shared_ptr<const Binary>> binaries_;
};

// A library tells its version only once it is loaded, which is slow. The size of its file tells releases apart too.
uintmax_t release_of(const LibrarySpec& spec, const Folders& folders) {
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(locate_library(spec, folders).value_or(""), error);
  return error ? 0 : bytes;
}

std::string library_releases() {
  const Folders folders = search_folders();
  return fmt::format("nvrtc {:x}, cublaslt {:x}, cudnn {:x}", release_of(nvrtc_spec(), folders),
                     release_of(cublaslt_spec(), folders), release_of(cudnn_graph_spec(), folders));
}

void require_new_enough(const DeviceInfo& device) {
  if (device.gpu.arch >= kOldestArch) return;
  fail(ErrorKind::Unavailable, "GPU {} ({}) is sm_{}, and Cupola needs sm_{} or newer. Use the CPU backend.",
       device.gpu.ordinal, device.name, device.gpu.arch, kOldestArch);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(DeviceInfo device)
      : device_(std::move(device)), context_(primary_context(device_.gpu.ordinal)), transfers_(make_stream(context_)) {}

  std::string name() const override { return "cuda"; }

  std::string fingerprint() const override {
    static const std::string libraries = library_releases();
    return fmt::format("{}, sm_{} x {}, CUDA {}, {}, kernels {:.12}, without [{}]", device_.name, device_.gpu.arch,
                       device_.gpu.multiprocessors, cuda_version_text(driver().version), libraries, kernel_files_hash(),
                       left_out_tactics());
  }

  // Without Hopper's kernels the passes must prepare for those of any other GPU too.
  Target target() const override { return target_for(is_left_out("hopper") ? kOldestArch : device_.gpu.arch); }
  bool is_asynchronous() const override { return true; }

  std::vector<Tactic> tactics(const Group& group, Sizes hints) override {
    // Families may keep references to the problem and the hints, which the caller need not keep alive.
    struct Kept {
      Kept(const Gpu& gpu, const Group& group, Sizes sizes)
          : hints(sizes.begin(), sizes.end()), problem{gpu, group, hints} {}
      std::vector<int64_t> hints;
      Problem problem;
    };
    const auto kept = std::make_shared<const Kept>(device_.gpu, group, hints);
    std::vector<Tactic> tactics = all_tactics(kept->problem);
    for (Tactic& tactic : tactics) {
      tactic.build = [kept, build = std::move(tactic.build)]() -> std::shared_ptr<const Kernel> {
        CompileRecorder recorder;
        std::shared_ptr<const Kernel> kernel = build();
        if (!kernel) return nullptr;
        return std::make_shared<BuiltKernel>(std::move(kernel), std::move(recorder.binaries));
      };
    }
    return tactics;
  }

  std::unique_ptr<Queue> make_queue() override { return make_cuda_queue(device_.gpu); }

  double time(std::span<const Launch> launches, Sizes sizes) override {
    std::call_once(timer_made_, [&] { timer_.emplace(device_.gpu); });
    return timer_->seconds(launches, sizes);
  }

  std::vector<double> time_pieces(std::span<const std::span<const Launch>> pieces, Sizes sizes) override {
    std::call_once(timer_made_, [&] { timer_.emplace(device_.gpu); });
    return timer_->seconds(pieces, sizes);
  }

  Memory allocate(size_t bytes) override {
    const SetupScope scope(context_);
    CUdeviceptr address = 0;
    check(driver().cuMemAlloc(&address, std::max<size_t>(bytes, 1)), fmt::format("cuMemAlloc of {} bytes", bytes));
    return own(context_, to_pointer(address), [](void* memory) { driver().cuMemFree(to_address(memory)); });
  }

  // The default stream is not used: it would spoil a capture on any other blocking stream.
  void upload(void* to, const void* from, size_t bytes) override {
    if (bytes == 0) return;
    const SetupScope scope(context_);
    CUPOLA_CU(cuMemcpyHtoDAsync, to_address(to), from, bytes, transfers_.get());
    CUPOLA_CU(cuStreamSynchronize, transfers_.get());
  }

  void download(void* to, const void* from, size_t bytes) override {
    if (bytes == 0) return;
    const SetupScope scope(context_);
    CUPOLA_CU(cuMemcpyDtoHAsync, to, to_address(from), bytes, transfers_.get());
    CUPOLA_CU(cuStreamSynchronize, transfers_.get());
  }

  void copy(StridedMemory to, StridedMemory from, std::span<const int64_t> shape, size_t element_bytes,
            Stream stream) override {
    const auto kernel = copy_.get(0, [&] { return StridedCopy(device_.gpu); });
    const ContextScope scope(context_);
    StreamLauncher launcher({context_}, static_cast<CUstream>(stream));
    kernel->enqueue(launcher, to, from, shape, element_bytes);
  }

  void synchronize(Stream stream) override {
    const SetupScope scope(context_);
    CUPOLA_CU(cuStreamSynchronize, static_cast<CUstream>(stream));
  }

  std::vector<uint64_t> hash_pieces(std::span<const Bytes> pieces, Stream stream,
                                    const std::function<void()>& meanwhile) override {
    const auto digester = digester_.get(0, [&] { return Digester(device_.gpu); });
    return digester->hash(context_, pieces, static_cast<CUstream>(stream), meanwhile);
  }

 private:
  DeviceInfo device_;
  CUcontext context_;
  Owned<CUstream> transfers_;
  Memo<int, StridedCopy> copy_;  // both are compiled on first use
  Memo<int, Digester> digester_;
  std::once_flag timer_made_;
  std::optional<Timer> timer_;
};

}  // namespace

int device_count() {
  int count = 0;
  const Driver* api = find_driver();
  return api != nullptr && api->cuDeviceGetCount(&count) == CUDA_SUCCESS ? count : 0;
}

bool has_usable_gpu(int ordinal) {
  try {
    return ordinal < device_count() && describe_device(ordinal).gpu.arch >= kOldestArch;
  } catch (const Error&) {
    return false;
  }
}

std::shared_ptr<Backend> make_backend(int ordinal) {
  DeviceInfo device = describe_device(ordinal);
  require_new_enough(device);
  return std::make_shared<CudaBackend>(std::move(device));
}

std::vector<Finding> diagnose() {
  std::vector<Finding> findings = {
      library_finding("NVIDIA driver", true,
                      [] {
                        return LibraryInfo{"CUDA " + cuda_version_text(driver().version), driver().path};
                      }),
      library_finding("NVRTC", true, nvrtc_info),
      library_finding("cuBLASLt", false, [] { return opened_cublaslt().get().info; }),
      library_finding("cuDNN", false, [] { return opened_cudnn().get().info; }),
  };
  for (int ordinal = 0; ordinal < device_count(); ++ordinal) {
    findings.push_back(make_finding(fmt::format("GPU {}", ordinal), false, [&](Finding& finding) {
      const DeviceInfo device = describe_device(ordinal);
      finding.version = fmt::format("{}, sm_{}, {} multiprocessors, {} MiB", device.name, device.gpu.arch,
                                    device.gpu.multiprocessors, device.memory_bytes >> 20);
      require_new_enough(device);
    }));
  }
  return findings;
}

std::vector<Binary> export_binaries(std::span<const Kernel* const> kernels) {
  std::vector<Binary> binaries;
  std::set<std::string_view> seen;
  for (const Kernel* kernel : kernels) {
    const auto* built = dynamic_cast<const BuiltKernel*>(kernel);
    if (built == nullptr) continue;
    for (const auto& binary : built->binaries()) {
      if (seen.insert(binary->key).second) binaries.push_back(*binary);
    }
  }
  return binaries;
}

}  // namespace cupola::cuda
