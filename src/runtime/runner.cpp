#include "runtime/runner.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "ir/error.hpp"

namespace cupola {
namespace {

// Streams that share a context run one after another, so this many get one each.
constexpr size_t kMostStreams = 4;

bool checks_indices(const Step& step) {
  return std::ranges::count(step.group.program.code, Instruction::Code::Check, &Instruction::code) > 0;
}

bool bad_index_can_reach_integers(const Schedule& schedule) {
  std::vector<bool> affected(schedule.buffers.size());
  const auto whole = [&](int id) { return whole_buffer(schedule.buffers, id); };
  for (const Step& step : schedule.steps) {
    if (!checks_indices(step) && std::ranges::none_of(step.buffers, [&](int id) { return affected[whole(id)]; }))
      continue;
    for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
      if (!step.group.slots[slot].written) continue;
      const Buffer& buffer = schedule.buffers[whole(step.buffers[slot])];
      if (buffer.kind != Buffer::Kind::Temporary && !is_float(buffer.dtype)) return true;
      affected[whole(step.buffers[slot])] = true;
    }
  }
  return false;
}

// A divisor is checked as an index is, and the flag does not say which failed.
std::string other_causes(const Schedule& schedule) {
  for (const Step& step : schedule.steps) {
    const std::vector<Instruction>& code = step.group.program.code;
    const auto divides = [](const Instruction& here) {
      return here.code == Instruction::Code::Apply && here.type == DType::I64 &&
             (here.op == Op::Div || here.op == Op::Rem);
    };
    if (checks_indices(step) && std::ranges::any_of(code, divides)) return " or integer division by zero";
  }
  return "";
}

std::string modules_that_index(const Schedule& schedule) {
  constexpr size_t kMostNamed = 4;
  std::set<std::string> modules;
  for (const Step& step : schedule.steps) {
    if (checks_indices(step)) modules.insert(step.modules.begin(), step.modules.end());
  }
  modules.erase("");
  if (modules.empty() || modules.size() > kMostNamed) return "";
  std::string text;
  for (const std::string& module : modules) text += fmt::format("{} '{}'", text.empty() ? " in" : " or", module);
  return text;
}

bool in_any_branch(const Plan& plan, bool (*holds)(const Schedule&)) {
  return std::ranges::any_of(plan.branches(), [&](const Plan* branch) { return holds(branch->schedule()); });
}

// What a failed check may mean. An assertion is checked as one index.
std::string causes_of_failure(const Graph& graph, const Schedule& schedule) {
  constexpr size_t kMostQuoted = 4;
  const std::string bad_index = "index out of range" + other_causes(schedule) + modules_that_index(schedule);
  std::set<std::string> messages(graph.assertions.begin(), graph.assertions.end());
  for (const Graph& other : graph.alternatives) messages.insert(other.assertions.begin(), other.assertions.end());
  if (messages.empty()) return bad_index;
  const auto indexes = [](const Node& node) { return node.prim == Prim::Gather || node.prim == Prim::Scatter; };
  const bool is_certain = graph.alternatives.empty() && std::ranges::count_if(graph.nodes, indexes) == 1;
  std::string text = (is_certain ? "" : bad_index + ", or ") + "an assertion in the model failed";
  messages.erase("");
  if (messages.size() > kMostQuoted) return text;
  for (const std::string& message : messages)
    text += fmt::format("{} \"{}\"", message == *messages.begin() ? ":" : " or", message);
  return text;
}

}  // namespace

class Runner::Loan {
 public:
  Loan(Runner& runner, Stream stream, State* state) : runner_(runner) {
    if (state != nullptr) turn_.emplace(*state, stream);
    context_ = runner.borrow(stream);
    if (state != nullptr) context_->use_state(state->addresses());
  }
  ~Loan() { runner_.give_back(std::move(context_)); }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  Context* operator->() const { return context_.get(); }

 private:
  Runner& runner_;
  std::optional<State::Turn> turn_;
  std::unique_ptr<Context> context_;
};

Runner::Runner(const Graph& graph, const Plan& plan, const Signature& signature, Backend& backend)
    : graph_(graph),
      plan_(plan),
      signature_(signature),
      backend_(backend),
      asynchronous_(backend.is_asynchronous()),
      state_count_(graph.inputs.size() - signature.inputs().size()),
      checks_indices_(in_any_branch(
          plan, [](const Schedule& schedule) { return std::ranges::any_of(schedule.steps, checks_indices); })),
      waits_for_indices_(checks_indices_ && (!asynchronous_ || in_any_branch(plan, bad_index_can_reach_integers))),
      causes_of_failure_(causes_of_failure(graph, plan.schedule())) {}

void Runner::run(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs, Stream stream, State* state) {
  run_allocating(
      inputs, [&outputs](Sizes) { return outputs; }, stream, state);
}

void Runner::run_allocating(std::span<const TensorRef> inputs, const OutputSource& source, Stream stream,
                            State* state) {
  const Sizes given = signature_.check_inputs(inputs);
  raise_pending_index_error();
  const Loan context(*this, stream, state_or_own(state));
  const std::optional<Sizes> sizes = context->count(inputs, given, stream);
  if (!sizes) raise_index_error("");
  const std::span<const TensorRef> outputs = source(*sizes);
  signature_.check_outputs(outputs, *sizes);
  context->run(inputs, outputs, stream);
  if (!waits_for_indices_ || context->is_captured()) return;
  backend_.synchronize(stream);
  if (context->take_index_error()) raise_index_error("");
}

void Runner::synchronize(Stream stream) {
  backend_.synchronize(stream);
  raise_pending_index_error();
}

void Runner::reset_state(State* state) {
  if (state_count_ > 0) state_or_own(state)->reset(graph_);
}

bool Runner::is_captured() {
  const std::scoped_lock lock(pool_mutex_);
  return !captured_.empty();
}

void Runner::take_over_from(Runner& old) {
  {
    const std::scoped_lock lock(old.pool_mutex_);
    for (const auto& context : old.idle_) context->wait();
  }
  inherited_index_error_ = old.take_index_error();
}

Runner::Usage Runner::usage() {
  Usage usage;
  for (const GraphInput& input : graph_.inputs) {
    if (input.initial_state) usage.state_bytes += input.initial_state->bytes();
  }
  const std::scoped_lock lock(pool_mutex_);
  for (const auto* contexts : {&idle_, &captured_}) {
    usage.contexts += contexts->size();
    for (const auto& context : *contexts) usage.context_bytes += context->device_bytes();
  }
  return usage;
}

std::unique_ptr<Context> Runner::borrow(Stream stream) {
  {
    const std::scoped_lock lock(pool_mutex_);
    auto chosen = idle_.end();
    for (auto it = idle_.begin(); it != idle_.end(); ++it) {
      if (!asynchronous_ || (*it)->last_stream() == stream) chosen = it;
    }
    if (chosen == idle_.end() && idle_.size() >= kMostStreams) chosen = idle_.begin();
    if (chosen != idle_.end()) {
      std::unique_ptr<Context> context = std::move(*chosen);
      idle_.erase(chosen);
      return context;
    }
  }
  return std::make_unique<Context>(plan_, signature_, backend_, state_count_);
}

void Runner::give_back(std::unique_ptr<Context> context) {
  const std::scoped_lock lock(pool_mutex_);
  auto& contexts = context->is_captured() ? captured_ : idle_;
  contexts.push_back(std::move(context));
}

State* Runner::state_or_own(State* state) {
  if (state != nullptr || state_count_ == 0) return state;
  const std::scoped_lock lock(pool_mutex_);
  if (!own_state_) own_state_ = std::make_unique<State>(graph_, backend_);
  return own_state_.get();
}

bool Runner::take_index_error() {
  const std::scoped_lock lock(pool_mutex_);
  bool failed = std::exchange(inherited_index_error_, false);
  for (const auto* contexts : {&idle_, &captured_}) {
    for (const auto& context : *contexts) failed |= context->take_index_error();
  }
  return failed;
}

void Runner::raise_pending_index_error() {
  if (checks_indices_ && asynchronous_ && take_index_error()) {
    raise_index_error(" during an earlier call, whose results are not valid");
  }
}

void Runner::raise_index_error(std::string_view when) const {
  fail(ErrorKind::IndexOutOfRange, "{}{}", causes_of_failure_, when);
}

}  // namespace cupola
