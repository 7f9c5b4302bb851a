#include <algorithm>
#include <numeric>

#include "fuse/inliner.hpp"
#include "ir/error.hpp"
#include "ir/plugin.hpp"

namespace cupola {
namespace {

using Accepts = std::function<bool(const Operand&)>;

bool has_unit_stride(const Operand& operand, size_t axis) {
  return operand.shape[axis] == 1 || operand.strides[axis] == 1;
}
bool has_contiguous_rows(const Operand& operand) { return has_unit_stride(operand, operand.shape.size() - 1); }
bool is_matrix(const Operand& operand) { return has_unit_stride(operand, 1) || has_unit_stride(operand, 2); }

class Drafter {
 public:
  Drafter(const Graph& graph, const FuseOptions& options, Drafts& drafts)
      : graph_(graph), options_(options), locations_(graph.nodes.size()), drafts_(drafts) {}

  void run(const std::vector<Storage>& storage) {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) {
      const GraphInput& input = graph_.inputs[i];
      locations_[input.node] = locate(graph_[input.node], input.order, Buffer::Kind::Input, static_cast<int>(i));
    }
    in_place_ = find_scatters_in_place(graph_, storage);
    store_nodes(storage);
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      if (!graph_.outputs[i].symbol) write_output(static_cast<int>(i));
    }
    write_updates();
  }

 private:
  void store_nodes(const std::vector<Storage>& storage) {
    for (const Node& node : graph_.nodes) {
      if (node.prim != Prim::Conv) continue;
      const NodeId input = node.inputs[0];
      conv_inputs_.emplace(graph_[input].prim == Prim::View ? graph_[input].inputs[0] : input, input);
    }
    std::multimap<NodeId, int> counts;
    for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
      if (graph_.outputs[i].symbol) counts.emplace(graph_.outputs[i].node, i);
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (storage[id] == Storage::Stored && graph_[id].prim != Prim::Input) locations_[id] = store(id);
      // Equal counts have become one node, and end one phase together.
      const auto [first, last] = counts.equal_range(id);
      const int phase = drafts_.phase();
      for (auto count = first; count != last; ++count) write_output(count->second);
      for (auto count = first; count != last; ++count) {
        drafts_.counts.push_back({phase, count->second, *graph_.outputs[count->second].symbol});
      }
    }
  }

  void write_output(int index) {
    const NodeId id = graph_.outputs[index].node;
    copy(id, locate(graph_[id], {}, Buffer::Kind::Output, index));
  }

  Location locate(const Node& node, std::span<const int> order, Buffer::Kind kind = Buffer::Kind::Temporary,
                  int index = -1) {
    drafts_.buffers.push_back({kind, node.dtype, element_count(node.shape), index});
    return {static_cast<int>(drafts_.buffers.size()) - 1, dense_strides(node.shape, order)};
  }

  static Draft loop_over(const Shape& shape) { return {{}, {shape, static_cast<int>(shape.size()), {}}}; }

  void finish(Draft step) {
    if (!step.has_core()) normalise_loops(step.program);
    step.phase = drafts_.phase();
    drafts_.steps.push_back(std::move(step));
  }

  // The order in which the memory that a node reads suggests to lay it out.
  std::vector<int> natural_order(NodeId id) {
    Draft trial = loop_over(graph_[id].shape);
    Inliner(graph_, locations_, trial).element(id, axes_of(graph_[id].shape));
    return memory_order(trial.program);
  }

  // What a convolution reads has its channels last, whatever its source has. A copy could mend that too, but it
  // would repeat the elements of an overlapping window.
  std::vector<int> order_of(NodeId id) {
    const auto reader = conv_inputs_.find(id);
    if (reader == conv_inputs_.end()) return natural_order(id);
    const Node& input = graph_[reader->second];
    std::vector<int> order(graph_[id].shape.size()), last_axis(order.size(), -1);
    std::iota(order.begin(), order.end(), 0);
    for (size_t axis = 0; axis < order.size() && input.prim == Prim::View; ++axis) {
      for_each_atom(input.as<IndexMap>()[axis], [&](const Atom& atom) {
        if (atom.kind == Atom::Kind::Axis) last_axis[axis] = std::max(last_axis[axis], atom.id);
      });
    }
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return last_axis[a] < last_axis[b]; });
    return order;
  }

  void copy(NodeId id, const Location& to, const Expr& offset = 0) {
    const std::vector<Expr> axes = axes_of(graph_[id].shape);
    Draft step = loop_over(graph_[id].shape);
    Inliner inliner(graph_, locations_, step);
    inliner.writer().store(to.buffer, offset + dot(axes, to.strides), inliner.element(id, axes));
    if (step.modules.empty()) add_module(step, graph_[id].module);
    finish(std::move(step));
  }

  Location store(NodeId id) {
    const Node& node = graph_[id];
    switch (node.prim) {
      case Prim::Constant: {
        Location location = locate(node, {}, Buffer::Kind::Constant);
        drafts_.buffers.back().constant = node.as<ConstantAttr>().tensor;
        return location;
      }
      case Prim::Concat: return concat(node);
      case Prim::Scatter: return scatter(node, !in_place_.empty() && in_place_[id]);
      case Prim::Reduce: return reduce(node);
      case Prim::Scan:
      case Prim::Sort: return along_rows(node);
      case Prim::MatMul: return matmul(node);
      case Prim::Conv: return conv(node);
      case Prim::Attention: return attention(node);
      case Prim::Loop: return loop(node);
      case Prim::Plugin: return plugin(node);
      case Prim::Moments: return moments(node);
      case Prim::NormMatMul: return norm_matmul(node);
      default: {
        Location location = locate(node, order_of(id));
        copy(id, location);
        return location;
      }
    }
  }

  Location concat(const Node& node) {
    const int axis = node.as<AxisAttr>().axis;
    const NodeId largest = *std::max_element(node.inputs.begin(), node.inputs.end(), [&](NodeId a, NodeId b) {
      return graph_[a].shape[axis].range().max < graph_[b].shape[axis].range().max;
    });
    Location location = locate(node, natural_order(largest));
    Expr start = 0;
    for (const NodeId part : node.inputs) {
      copy(part, location, start * location.strides[axis]);
      start = start + graph_[part].shape[axis];
    }
    return location;
  }

  Location scatter(const Node& node, bool in_place) {
    Location location = in_place ? locations_[node.inputs[0]] : locate(node, natural_order(node.inputs[0]));
    if (!in_place) copy(node.inputs[0], location);
    const Shape& domain = graph_[node.inputs[1]].shape;
    const auto& [map, combine] = node.as<ScatterAttr>();
    Draft step = loop_over(domain);
    step.pinned = true;
    add_module(step, node.module);
    Inliner inliner(graph_, locations_, step);
    const auto [index, in_range] = inliner.resolve(map, std::span(node.inputs).subspan(2), axes_of(domain));
    const int value = inliner.element(node.inputs[1], axes_of(domain));
    const int written = inliner.writer().store(location.buffer, dot(index, location.strides), value, in_range);
    if (combine) {
      step.program.code[written].code = Instruction::Code::Combine;
      step.program.code[written].op = *combine;
    }
    finish(std::move(step));
    return location;
  }

  Location reduce(const Node& node) {
    const auto& [op, reduced] = node.as<ReduceAttr>();
    const Shape& source = graph_[node.inputs[0]].shape;
    Location location = locate(node, natural_order(node.inputs[0]));
    Draft step = loop_over(node.shape);
    const std::vector<Expr> kept = axes_of(node.shape);
    IndexMap position = kept;
    for (const int axis : reduced) {
      position[axis] = Expr::axis(step.program.rank(), source[axis]);
      step.program.loops.push_back(source[axis]);
    }
    Inliner inliner(graph_, locations_, step);
    ProgramWriter& writer = inliner.writer();
    int value = inliner.element(node.inputs[0], position);
    if (element_count(std::span(step.program.loops).subspan(kept.size())) != 1) value = writer.reduce(op, value);
    writer.store(location.buffer, dot(kept, location.strides),
                 is_integer(node.dtype) ? writer.cast(value, node.dtype) : value);
    add_module(step, node.module);
    finish(std::move(step));
    return location;
  }

  // A node as a strided window on memory, if it is one.
  std::optional<Operand> window(NodeId id) const {
    const Node& node = graph_[id];
    const bool is_view = node.prim == Prim::View;
    const Location& location = locations_[is_view ? node.inputs[0] : id];
    if (location.buffer < 0) return std::nullopt;
    const Expr index = dot(is_view ? node.as<IndexMap>() : axes_of(node.shape), location.strides);
    Operand operand{location.buffer, substitute_axes(index, Shape(node.shape.size())), node.shape, {}};
    for (int axis = 0; axis < node.rank(); ++axis) {
      const auto stride = stride_along(index, axis);
      if (!stride || !provably_less_equal(0, *stride)) return std::nullopt;
      operand.strides.push_back(*stride);
    }
    return operand;
  }

  // A core's operand: where it lies if the core can read it there, or else a dense copy.
  Operand operand(NodeId id, const Accepts& accepts) {
    if (const auto found = window(id); found && accepts(*found)) return *found;
    auto [entry, is_new] = dense_copies_.try_emplace(id);
    if (is_new) {
      entry->second = locate(graph_[id], {});
      copy(id, entry->second);
    }
    return Operand::whole(entry->second.buffer, graph_[id].shape);
  }

  bool is_constant(const Operand& operand) const {
    return drafts_.buffers[operand.slot].kind == Buffer::Kind::Constant;
  }
  bool fills_its_slot(const Operand& operand) const {
    return operand.is_dense() && element_count(operand.shape) == drafts_.buffers[operand.slot].count;
  }

  // A step whose program stores the core's result, as [rows, columns].
  Location product(const Node& node, Core core) {
    Location location = locate(node, {});
    const Shape loops = {element_count(std::span(node.shape).first(node.shape.size() - 1)), node.shape.back()};
    Draft step = loop_over(loops);
    step.core = std::move(core);
    add_module(step, node.module);
    ProgramWriter writer(step.program);
    const int sum = writer.add({.code = Instruction::Code::Accumulator, .type = compute_type(node.dtype)});
    writer.store(location.buffer, dot(axes_of(loops), dense_strides(loops)),
                 is_integer(node.dtype) ? writer.cast(sum, node.dtype) : sum);
    finish(std::move(step));
    return location;
  }

  Location matmul(const Node& node) {
    const Operand b = operand(node.inputs[1], [&](const Operand& found) {
      return is_constant(found) ? fills_its_slot(found) : is_matrix(found);
    });
    // Kernels on packed weights read their other operand along K.
    const Operand a = operand(node.inputs[0], is_constant(b) ? has_contiguous_rows : is_matrix);
    MatMulCore core{a, b, options_.tf32_matmul && graph_[node.inputs[1]].dtype == DType::F32};
    if (node.inputs.size() > 2) {
      core.scales = operand(node.inputs[2], [&](const Operand& found) { return fills_its_slot(found); });
    }
    return product(node, core);
  }

  void finish_norm(const Node& node, const NormMatMulCore& core, int rows_buffer) {
    Draft step{{}, norm_program(core, graph_[node.inputs[0]].dtype, rows_buffer)};
    add_module(step, node.module);
    finish(std::move(step));
  }

  Location moments(const Node& node) {
    Location location = locate(node, {});
    const Operand x = operand(node.inputs[0], has_contiguous_rows);
    const NormMatMulCore core{{x, x}, node.as<NormAttr>(), Operand::whole(location.buffer, node.shape)};
    finish_norm(node, core, -1);
    moments_.insert_or_assign(node.inputs[0], PendingMoments{&node, drafts_.steps.size() - 1, location.buffer});
    return location;
  }

  // A product that normalises the same rows finds their moments anyway, so it stands in for their step.
  std::optional<Operand> take_over_moments(const Node& product) {
    const auto entry = moments_.extract(product.inputs[0]);
    if (!entry || entry.mapped().node->as<NormAttr>() != product.as<NormAttr>()) return std::nullopt;
    const auto [node, step, buffer] = entry.mapped();
    for (const Draft& later : std::span(drafts_.steps).subspan(step)) {
      const std::vector<int> read = buffers_read(later);
      if (std::find(read.begin(), read.end(), buffer) != read.end()) return std::nullopt;
    }
    drafts_.steps[step] = {};
    return Operand::whole(buffer, node->shape);
  }

  Location norm_matmul(const Node& node) {
    const Operand a = operand(node.inputs[0], has_contiguous_rows);
    const Operand b = operand(node.inputs[1], [&](const Operand& found) { return fills_its_slot(found); });
    const NormMatMulCore core{{a, b}, node.as<NormAttr>(), take_over_moments(node)};
    if (options_.norm_cores) return product(node, core);
    const int rows = locate(graph_[node.inputs[0]], {}).buffer;
    finish_norm(node, core, rows);
    return product(node, MatMulCore{Operand::whole(rows, a.shape), b});
  }

  Location conv(const Node& node) {
    const bool any_layout = options_.images && is_image(graph_[node.inputs[0]].shape, node.as<ConvAttr>());
    const Operand x =
        operand(node.inputs[0], [&](const Operand& found) { return any_layout || has_contiguous_rows(found); });
    const Operand weight = operand(node.inputs[1], [&](const Operand& found) { return fills_its_slot(found); });
    const bool tf32 = options_.tf32_conv && graph_[node.inputs[1]].dtype == DType::F32;
    return product(node, ConvCore{x, weight, node.as<ConvAttr>(), node.shape, tf32});
  }

  void finish_core(const Node& node, Core core) {
    Draft step{std::move(core)};
    add_module(step, node.module);
    finish(std::move(step));
  }

  Location attention(const Node& node) {
    Location location = locate(node, {});
    AttentionCore core{operand(node.inputs[0], has_contiguous_rows),
                       operand(node.inputs[1], has_contiguous_rows),
                       operand(node.inputs[2], has_contiguous_rows),
                       Operand::whole(location.buffer, node.shape),
                       std::nullopt,
                       node.as<AttentionAttr>()};
    const auto any = [](const Operand&) { return true; };
    if (is_quantised(node.dtype)) core.factor = operand(node.inputs.back(), any);
    if (node.inputs.size() > (core.factor ? 4 : 3)) core.mask = operand(node.inputs[3], any);
    finish_core(node, std::move(core));
    return location;
  }

  // Scan and Sort work on dense rows, so their axis goes last in memory. Merging removes the copy where it can.
  Location along_rows(const Node& node) {
    const bool is_scan = node.prim == Prim::Scan;
    const int axis = is_scan ? node.as<ScanAttr>().axis : node.as<SortAttr>().axis;
    std::vector<int> order(node.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
    const Location rows = locate(graph_[node.inputs[0]], order);
    copy(node.inputs[0], rows);
    Location location = locate(node, order);
    Shape others = node.shape;
    others[axis] = 1;
    const Shape shape = {element_count(others), node.shape[axis]};
    const Operand x = Operand::whole(rows.buffer, shape), result = Operand::whole(location.buffer, shape);
    finish_core(node, is_scan ? Core(ScanCore{x, result, node.as<ScanAttr>().op})
                              : Core(SortCore{x, result, node.as<SortAttr>().descending}));
    return location;
  }

  // The first of its results to be needed runs the kernel for all.
  Location plugin(const Node& node) {
    const auto& [call, use, result] = node.as<PluginAttr>();
    std::vector<Location>& results = plugin_results_[{node.inputs, fmt::format("{} {}", use, to_string(*call))}];
    if (!results.empty()) return results[result];
    PluginCore core{call, {}, static_cast<int>(call->results.size())};
    for (const NodeId input : node.inputs) {
      core.operands.push_back(
          operand(input, [](const Operand& found) { return found.is_dense() && found.offset == 0; }));
    }
    for (const auto& [dtype, shape] : call->results) {
      results.push_back(locate({Prim::Plugin, dtype, shape}, {}));
      core.operands.push_back(Operand::whole(results.back().buffer, shape));
    }
    finish_core(node, std::move(core));
    return results[result];
  }

  // Room for `length` values like `slice`, one after another.
  Location stack(const Node& slice, const Expr& length) {
    const Expr stride = slice_stride(slice.dtype, element_count(slice.shape));
    Location location = locate(slice, {});
    drafts_.buffers.back().count = length * stride;
    location.strides.insert(location.strides.begin(), stride);
    return location;
  }

  Location slice_of(const Location& stacked, const Node& slice, int lead) {
    Location location = locate(slice, {}, Buffer::Kind::Slice, stacked.buffer);
    drafts_.buffers.back().lead = lead;
    return location;
  }

  // The body's steps are ordinary ones. Only their addresses change from trip to trip.
  Location loop(const Node& node) {
    const auto& [body, sequences] = node.as<LoopAttr>();
    const size_t states = body->outputs.size();
    Drafter inner(*body, options_, drafts_);
    std::vector<Location> stacks;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const NodeId given = node.inputs[i], parameter = body->inputs[i].node;
      if (i >= states + sequences) {
        const Operand shared = operand(given, [&](const Operand& found) { return fills_its_slot(found); });
        inner.locations_[parameter] = {shared.slot, dense_strides(shared.shape)};
        continue;
      }
      stacks.push_back(stack((*body)[parameter], node.shape[0]));
      inner.locations_[parameter] = slice_of(stacks[i], (*body)[parameter], 0);
      copy(given, i < states ? Location{stacks[i].buffer, dense_strides(graph_[given].shape)} : stacks[i]);
    }
    const size_t first = drafts_.steps.size();
    inner.store_nodes(choose_storage(*body));
    for (size_t i = 0; i < states; ++i) {
      const NodeId next = body->outputs[i].node;
      inner.copy(next, slice_of(stacks[i], (*body)[next], 1));
    }
    for (Draft& step : std::span(drafts_.steps).subspan(first)) {
      step.loop = static_cast<int>(drafts_.trips.size());
      add_module(step, node.module);
    }
    drafts_.trips.push_back(node.shape[0] - 1);
    return join_states(node, std::span(stacks).first(states));
  }

  Location join_states(const Node& node, std::span<const Location> stacks) {
    Location location = locate(node, {});
    Expr start = 0;
    for (size_t i = 0; i < stacks.size(); ++i) {
      Shape shape = node.shape;
      shape.back() = graph_[node.inputs[i]].shape.back();
      const std::vector<Expr> axes = axes_of(shape);
      Draft step = loop_over(shape);
      add_module(step, node.module);
      ProgramWriter writer(step.program);
      writer.store(location.buffer, start + dot(axes, location.strides),
                   writer.load(stacks[i].buffer, node.dtype, dot(axes, stacks[i].strides)));
      finish(std::move(step));
      start = start + shape.back();
    }
    return location;
  }

  // Every new value is complete before any input changes, since one update may read another's input.
  void write_updates() {
    std::vector<Draft> writes;
    for (const Update& update : graph_.updates) {
      const GraphInput& input = graph_.inputs[update.input];
      if (locations_[update.node].buffer == locations_[input.node].buffer) continue;
      const Location staged = locate(graph_[input.node], input.order);
      copy(update.node, staged);
      const Buffer& buffer = drafts_.buffers[staged.buffer];
      Draft& step = writes.emplace_back(loop_over({buffer.count}));
      step.pinned = true;
      ProgramWriter writer(step.program);
      const Expr index = Expr::axis(0, buffer.count);
      writer.store(locations_[input.node].buffer, index, writer.load(staged.buffer, buffer.dtype, index));
    }
    for (Draft& step : writes) finish(std::move(step));
  }

  struct PendingMoments {
    const Node* node;
    size_t step;
    int buffer;
  };

  const Graph& graph_;
  const FuseOptions& options_;
  std::vector<Location> locations_;
  std::vector<bool> in_place_;  // empty in a loop's body
  std::map<NodeId, Location> dense_copies_;
  std::map<NodeId, NodeId> conv_inputs_;      // a stored node, and the view through which a convolution reads it
  std::map<NodeId, PendingMoments> moments_;  // by the node whose rows they describe
  std::map<std::pair<std::vector<NodeId>, std::string>, std::vector<Location>> plugin_results_;
  Drafts& drafts_;
};

}  // namespace

bool is_image(const Shape& x, const ConvAttr& conv) {
  return conv.groups == 1 && conv.stride.size() == 2 && x[3].is_constant() && x[3].offset() <= 4;
}

Drafts draft_steps(const Graph& graph, const std::vector<Storage>& storage, const FuseOptions& options) {
  Drafts drafts;
  Drafter(graph, options, drafts).run(storage);
  return drafts;
}

}  // namespace cupola
