#include "backends/cuda/digest.hpp"

#include <bit>

#include "backends/cuda/launcher.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

constexpr unsigned kThreads = 512;

struct Piece {
  const std::byte *begin, *end;
};

}  // namespace

Digester::Digester(const Gpu& gpu)
    : function_(
          compile(gpu, fmt::format("constexpr int kThreads = {};\n#include \"digest.cuh\"\n", kThreads), "digest")) {}

Digester::Exchange Digester::take_exchange(CUcontext context, size_t count) const {
  Exchange exchange;
  if (const std::lock_guard lock(spares_->mutex); !spares_->list.empty()) {
    exchange = std::move(spares_->list.back());
    spares_->list.pop_back();
  }
  if (exchange.capacity >= count) return exchange;
  const size_t capacity = std::bit_ceil(count);
  return {capacity, map_memory(context, capacity * sizeof(Piece)), map_memory(context, capacity * sizeof(uint64_t)),
          make_event(context, CU_EVENT_DISABLE_TIMING)};
}

std::vector<uint64_t> Digester::hash(CUcontext context, std::span<const Bytes> pieces, CUstream stream,
                                     const std::function<void()>& meanwhile) const {
  if (pieces.empty()) {
    meanwhile();
    return {};
  }
  Exchange exchange = take_exchange(context, pieces.size());
  auto* listed = static_cast<Piece*>(exchange.pieces.host.get());
  for (const Bytes piece : pieces) *listed++ = {piece.data(), piece.data() + piece.size()};
  {
    const ContextScope scope(context);
    Arguments arguments;
    arguments.add(exchange.pieces.device);
    arguments.add(exchange.hashes.device);
    StreamLauncher({context}, stream)
        .launch(*function_, {.blocks = {static_cast<unsigned>(pieces.size()), 1, 1}, .threads = kThreads}, arguments);
    CUPOLA_CU(cuEventRecord, exchange.done.get(), stream);
  }
  meanwhile();
  const SetupScope scope(context);
  CUPOLA_CU(cuEventSynchronize, exchange.done.get());
  const auto* first = static_cast<const uint64_t*>(exchange.hashes.host.get());
  std::vector<uint64_t> hashes(first, first + pieces.size());
  const std::lock_guard lock(spares_->mutex);
  spares_->list.push_back(std::move(exchange));
  return hashes;
}

}  // namespace cupola::cuda
