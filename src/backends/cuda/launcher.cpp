#include "backends/cuda/launcher.hpp"

#include <algorithm>
#include <utility>

#include "backends/cuda/compile.hpp"
#include "ir/error.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

constexpr size_t kLeastPrefetch = 32 << 10;
constexpr size_t kMostPrefetch = 8 << 20;
// Allocations are aligned to this, so a shorter gap between two constants can be read.
constexpr uintptr_t kAllocationAlignment = 256;

// The longest run of neighbouring constants.
Bytes longest_run(std::vector<Bytes> constants) {
  const auto address = [](Bytes bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); };
  std::ranges::sort(constants, {}, address);
  Bytes longest;
  Bytes run;
  for (const Bytes next : constants) {
    if (!run.empty() && address(next) < address(run) + run.size() + kAllocationAlignment) {
      run = {run.data(), std::max<size_t>(run.size(), address(next) - address(run) + next.size())};
    } else {
      run = next;
    }
    if (run.size() > longest.size()) longest = run;
  }
  return longest;
}

void enqueue(Launcher& launcher, std::span<const Launch> launches, size_t i, Sizes sizes, Bytes upcoming) {
  const Launch& launch = launches[i];
  static_cast<const CudaKernel*>(launch.kernel)
      ->enqueue(launcher, {launch.slots, sizes, launch.workspace, upcoming, i % 2 == 1});
}

void check_launch(CUresult status, std::string_view call, const Function& function, const Grid& grid) {
  if (status == CUDA_SUCCESS) return;
  throw_driver_error(status, fmt::format("{} of {} ({} x {} x {} blocks of {} threads, {} bytes shared, cluster of {})",
                                         call, function.entry, grid.blocks[0], grid.blocks[1], grid.blocks[2],
                                         grid.threads, grid.shared_bytes, grid.cluster));
}

// Ends its capture in any case, so that the stream can be used again after an error.
class Capture {
 public:
  Capture(CUcontext context, CUstream stream) : context_(context), stream_(stream) {
    CUPOLA_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  }
  ~Capture() {
    if (stream_ == nullptr) return;
    CUgraph graph = nullptr;
    find_driver()->cuStreamEndCapture(stream_, &graph);
    if (graph != nullptr) find_driver()->cuGraphDestroy(graph);
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  // The nodes that the next one will follow.
  std::vector<CUgraphNode> ends() const {
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
    const Driver& api = driver();
    check(api.capture_info_with_edges != nullptr
              ? api.capture_info_with_edges(stream_, &status, nullptr, nullptr, &nodes, &edges, &count)
              : api.cuStreamGetCaptureInfo(stream_, &status, nullptr, nullptr, &nodes, &count),
          "cuStreamGetCaptureInfo");
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      fail(ErrorKind::Device, "cuStreamGetCaptureInfo gave state {} after a launch", int{status});
    }
    return {nodes, nodes + count};
  }

  void continue_from(std::vector<CUgraphNode> nodes) const {
    CUPOLA_CU(cuStreamUpdateCaptureDependencies, stream_, nodes.data(), nodes.size(),
              CU_STREAM_SET_CAPTURE_DEPENDENCIES);
  }

  Owned<CUgraph> finish() {
    CUgraph graph = nullptr;
    CUPOLA_CU(cuStreamEndCapture, std::exchange(stream_, nullptr), &graph);
    return own(context_, graph, driver().cuGraphDestroy);
  }

 private:
  CUcontext context_;
  CUstream stream_;
};

}  // namespace

LaunchSettings launch_settings(const Gpu& gpu, void* index_error_flag) {
  // Graphs have had such edges since CUDA 12.3.
  const bool has_overlap = gpu.has_dependent_launch() && driver().version >= 12030;
  const bool wanted = environment_variable("CUPOLA_NO_PDL") != "1";
  return {primary_context(gpu.ordinal), has_overlap && wanted, index_error_flag, wanted};
}

void** ParameterBuffer::fill(const Function& function, const Arguments& arguments) {
  const Bytes bytes = arguments.bytes();
  blocks_.assign(std::max<size_t>(1, (bytes.size() + sizeof(Block) - 1) / sizeof(Block)), Block{});
  if (function.parameter_bytes > blocks_.size() * sizeof(Block)) {
    fail(ErrorKind::Internal, "Kernel {} takes {} bytes of arguments, but was given {}", function.entry,
         function.parameter_bytes, bytes.size());
  }
  first_ = blocks_.data();
  std::ranges::copy(bytes, static_cast<std::byte*>(first_));
  return &first_;
}

void StreamLauncher::launch(const Function& function, const Grid& grid, const Arguments& arguments) {
  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
  config.gridDimX = grid.blocks[0];
  config.gridDimY = grid.blocks[1];
  config.gridDimZ = grid.blocks[2];
  config.blockDimX = grid.threads;
  config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = grid.shared_bytes;
  config.hStream = stream_;
  config.attrs = attributes.data();
  if (settings_.overlap && previous_is_ours_) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {grid.cluster, 1, 1};
  }
  check_launch(driver().cuLaunchKernelEx(&config, function.handle, parameters_.fill(function, arguments), nullptr),
               "cuLaunchKernelEx", function, grid);
  previous_is_ours_ = true;
  ++calls_;
}

void StreamLauncher::call_library(const std::function<void(CUstream)>& call) {
  previous_is_ours_ = false;
  ++calls_;
  call(stream_);
}

std::vector<Bytes> find_upcoming(std::span<const Launch> launches) {
  // For each launch, the first sizeable constants from there on.
  std::vector<Bytes> onwards(launches.size() + 1);
  for (size_t i = launches.size(); i-- > 0;) {
    const Bytes run = longest_run(launches[i].constants);
    // The copy engine prefetches in units of 16 bytes.
    onwards[i] =
        run.size() < kLeastPrefetch ? onwards[i + 1] : run.first(std::min(run.size() / 16 * 16, kMostPrefetch));
  }
  // Each launch of a wave prefetches for its counterpart in the next.
  std::vector<Bytes> upcoming(launches.size());
  for (size_t first = 0, end = 1; first < launches.size(); first = end++) {
    while (end < launches.size() && launches[end].beside_previous) ++end;
    for (size_t i = first; i < end; ++i) upcoming[i] = onwards[std::min(i + end - first, launches.size())];
  }
  return upcoming;
}

bool launch_plainly(const LaunchSettings& settings, std::span<const Launch> launches, Sizes sizes, CUstream stream) {
  const SetupScope scope(settings.context);  // libraries load their kernels on first use
  StreamLauncher launcher(settings, stream);
  const std::vector<Bytes> upcoming = find_upcoming(launches);
  for (size_t i = 0; i < launches.size(); ++i) enqueue(launcher, launches, i, sizes, upcoming[i]);
  return launcher.has_queued_one_kernel();
}

struct LaunchGraph::Node {
  CUgraphNode handle;
  std::vector<std::byte> arguments;  // as the executable has them
};

struct LaunchGraph::External {
  size_t launch;
  Bytes upcoming;
  std::vector<void*> slots;  // as the executable has them
  std::vector<Node> nodes;
  size_t part;
};

// A graph, or else one launch that cannot be in any.
struct LaunchGraph::Part {
  Owned<CUgraph> graph;  // its nodes name those of the executable
  Owned<CUgraphExec> executable;
  size_t launch = 0;
  Launch plain;
};

class LaunchGraph::Recorder final : public StreamLauncher {
 public:
  Recorder(const LaunchSettings& settings, CUstream stream, const Capture& capture)
      : StreamLauncher(settings, stream), capture_(capture) {}

  void launch(const Function& function, const Grid& grid, const Arguments& arguments) override {
    StreamLauncher::launch(function, grid, arguments);
    if (nodes == nullptr) return;
    nodes->push_back({capture_.ends().at(0), {arguments.bytes().begin(), arguments.bytes().end()}});
  }

  // Before each launch: starts another branch from where the last one started, or else joins the branches so far.
  void place(bool beside_previous) {
    Frontier now{capture_.ends(), previous_is_ours_};
    if (!beside_previous && branches_.nodes.empty()) {
      fork_ = std::move(now);
      return;
    }
    for (CUgraphNode node : now.nodes) {
      if (std::ranges::count(branches_.nodes, node) == 0) branches_.nodes.push_back(node);
    }
    branches_.is_ours = branches_.is_ours && now.is_ours;
    if (!beside_previous) fork_ = std::exchange(branches_, {{}, true});
    capture_.continue_from(fork_.nodes);
    previous_is_ours_ = fork_.is_ours;
  }

  std::vector<Node>* nodes = nullptr;  // where to note launches

 private:
  struct Frontier {
    std::vector<CUgraphNode> nodes;
    bool is_ours;
  };

  const Capture& capture_;
  Frontier fork_{{}, false}, branches_{{}, true};
};

class LaunchGraph::Patcher final : public Launcher {
 public:
  Patcher(LaunchGraph& graph, External& external)
      : graph_(graph), executable_(graph.parts_[external.part].executable.get()), nodes_(external.nodes) {}

  // A node's edges and attributes, its cluster among them, are no part of its parameters, and stay as they are.
  void launch(const Function& function, const Grid& grid, const Arguments& arguments) override {
    if (nodes_.empty()) fail(ErrorKind::Internal, "Kernel {} made more launches than were recorded", function.entry);
    Node& node = nodes_.front();
    nodes_ = nodes_.subspan(1);
    const Bytes bytes = arguments.bytes();
    if (std::ranges::equal(bytes, node.arguments)) return;

    CUDA_KERNEL_NODE_PARAMS_v2 parameters{};
    parameters.func = function.handle;
    parameters.gridDimX = grid.blocks[0];
    parameters.gridDimY = grid.blocks[1];
    parameters.gridDimZ = grid.blocks[2];
    parameters.blockDimX = grid.threads;
    parameters.blockDimY = parameters.blockDimZ = 1;
    parameters.sharedMemBytes = grid.shared_bytes;
    parameters.kernelParams = graph_.parameters_.fill(function, arguments);
    check_launch(driver().cuGraphExecKernelNodeSetParams(executable_, node.handle, &parameters),
                 "cuGraphExecKernelNodeSetParams", function, grid);
    node.arguments.assign(bytes.begin(), bytes.end());
  }
  void call_library(const std::function<void(CUstream)>& /*call*/) override {}
  void* index_error_flag() const override { return graph_.settings_.index_error_flag; }

 private:
  LaunchGraph& graph_;
  CUgraphExec executable_;
  std::span<Node> nodes_;
};

LaunchGraph::LaunchGraph(const LaunchSettings& settings, std::span<const Launch> launches, Sizes sizes, CUstream idle)
    : settings_(settings), sizes_(sizes.begin(), sizes.end()) {
  const SetupScope scope(settings.context);
  const std::vector<Bytes> upcoming = find_upcoming(launches);
  const auto is_capturable = [&](size_t i) {
    return static_cast<const CudaKernel*>(launches[i].kernel)->is_capturable();
  };
  for (size_t i = 0; i < launches.size();) {
    Part& part = parts_.emplace_back();
    if (!is_capturable(i)) {
      part.launch = i;
      part.plain = launches[i++];
      continue;
    }
    Capture capture(settings.context, idle);
    Recorder recorder(settings, idle, capture);
    for (const size_t first = i; i < launches.size() && is_capturable(i); ++i) {
      recorder.place(settings.forks && i > first && launches[i].beside_previous);
      if (launches[i].external) externals_.push_back({i, upcoming[i], launches[i].slots, {}, parts_.size() - 1});
      recorder.nodes = launches[i].external ? &externals_.back().nodes : nullptr;
      enqueue(recorder, launches, i, sizes, upcoming[i]);
    }
    part.graph = capture.finish();
    CUgraphExec executable = nullptr;
    CUPOLA_CU(cuGraphInstantiateWithFlags, &executable, part.graph.get(), 0);
    part.executable = own(settings.context, executable, driver().cuGraphExecDestroy);
  }
}

LaunchGraph::~LaunchGraph() = default;

void LaunchGraph::patch(std::span<const Launch> launches, Sizes sizes) {
  for (Part& part : parts_) {
    if (!part.executable) part.plain.slots = launches[part.launch].slots;
  }
  for (External& external : externals_) {
    const Launch& launch = launches[external.launch];
    if (launch.slots == external.slots) continue;
    external.slots.clear();  // after an error part way, no addresses are current
    Patcher patcher(*this, external);
    enqueue(patcher, launches, external.launch, sizes, external.upcoming);
    external.slots = launch.slots;
  }
}

void LaunchGraph::launch(CUstream stream) const {
  for (const Part& part : parts_) {
    if (part.executable) {
      CUPOLA_CU(cuGraphLaunch, part.executable.get(), stream);
    } else {
      launch_plainly(settings_, {&part.plain, 1}, sizes_, stream);
    }
  }
}

}  // namespace cupola::cuda
