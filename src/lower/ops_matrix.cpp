// Matrix products and contractions.
#include <algorithm>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// beta * self + alpha * term. Where beta is 0, self is not read at all.
Value add_to_self(Call& c, Value term) {
  if (!c.is_default("alpha", 1)) term = term * c.operand("alpha", term.dtype());
  if (c.has("beta") && c.is_default("beta", 0)) return term;
  const Value self =
      c.is_default("beta", 1) ? c.operand("self", term.dtype()) : c.self() * c.operand("beta", term.dtype());
  return term + expand(self, term.shape());
}

Value multiply(Value a, Value b) {
  const DType dtype = promote(a.dtype(), b.dtype());
  return binary(dtype == DType::Bool ? Op::And : Op::Mul, cast(a, dtype), cast(b, dtype));
}

Value outer(Value a, Value b) { return multiply(unsqueeze(a, 1), b); }

// A tensor whose axes have labels.
struct Labelled {
  Value value;
  std::vector<int> labels;

  bool has(int label) const { return std::ranges::count(labels, label) > 0; }
  int axis(int label) const { return static_cast<int>(std::ranges::find(labels, label) - labels.begin()); }

  Shape sizes(const std::vector<int>& wanted) const {
    Shape shape;
    for (const int label : wanted) shape.push_back(value.size(axis(label)));
    return shape;
  }

  // With these axes, in this order. A label that the tensor repeats takes the diagonal.
  Value arranged(const std::vector<int>& wanted) const {
    const Shape shape = sizes(wanted);
    const Labelled target{{}, wanted};
    IndexMap index;
    for (const int label : labels) {
      require_equal(*value.builder, value.size(static_cast<int>(index.size())), shape.at(target.axis(label)));
      index.push_back(Expr::axis(target.axis(label), shape[target.axis(label)]));
    }
    return view(value, shape, index);
  }
};

std::vector<int> chained(std::vector<int> a, const std::vector<int>& b, const std::vector<int>& c = {}) {
  a.insert(a.end(), b.begin(), b.end());
  a.insert(a.end(), c.begin(), c.end());
  return a;
}

// Takes diagonals, and sums over the labels that are not in `needed`.
Labelled reduced_to(const Labelled& x, const std::vector<int>& needed) {
  std::vector<int> kept, summed;
  for (const int label : x.labels) {
    std::vector<int>& group = std::ranges::count(needed, label) > 0 ? kept : summed;
    if (std::ranges::count(group, label) == 0) group.push_back(label);
  }
  const Value arranged = x.arranged(chained(kept, summed));
  const std::vector<int> axes = axis_range(static_cast<int>(kept.size()), arranged.rank());
  return {remove_axes(sum(arranged, axes), axes), kept};
}

Labelled contract(Labelled a, Labelled b, const std::vector<int>& needed) {
  a = reduced_to(a, chained(needed, b.labels));
  b = reduced_to(b, chained(needed, a.labels));
  std::vector<int> batch, rows, columns, depth;
  Shape a_shape = a.value.shape(), b_shape = b.value.shape();
  for (const int label : a.labels) {
    (!b.has(label) ? rows : std::ranges::count(needed, label) > 0 ? batch : depth).push_back(label);
    if (!b.has(label)) continue;
    a_shape[a.axis(label)] = b_shape[b.axis(label)] =
        common_shape(*a.value.builder, a.sizes({label}), b.sizes({label}))[0];
  }
  std::ranges::copy_if(b.labels, std::back_inserter(columns), [&](int label) { return !a.has(label); });
  a.value = expand(a.value, a_shape);
  b.value = expand(b.value, b_shape);
  const auto as_matrices = [&](const Labelled& x, const std::vector<int>& own) {
    return reshape(x.arranged(chained(batch, own, depth)),
                   {element_count(x.sizes(batch)), element_count(x.sizes(own)), element_count(x.sizes(depth))});
  };
  const Value left = as_matrices(a, rows), right = as_matrices(b, columns);
  const Value result = left.size(2) == 1 ? multiply(left, transpose(right, 1, 2)) : matmul(left, right);
  return {reshape(result, joined(a.sizes(chained(batch, rows)), b.sizes(columns))), chained(batch, rows, columns)};
}

Value contract_all(const std::vector<Labelled>& operands, const std::vector<int>& output) {
  Labelled result = operands.at(0);
  for (size_t next = 1; next < operands.size(); ++next) {
    std::vector<int> needed = output;
    for (size_t later = next + 1; later < operands.size(); ++later) needed = chained(needed, operands[later].labels);
    result = contract(result, operands[next], needed);
  }
  return reduced_to(result, output).arranged(output);
}

// A letter is its own label. The axes of an ellipsis are -1, -2, ... from its end.
std::vector<int> labels_of(Name term, int ellipsis_axes) {
  std::vector<int> labels;
  const size_t dots = term.find("...");
  for (size_t i = 0; i < term.size(); ++i) {
    if (i == dots) labels = chained(labels, axis_range(-ellipsis_axes, 0));
    if (term[i] != '.') labels.push_back(static_cast<unsigned char>(term[i]));
  }
  return labels;
}

Value einsum(Call& c) {
  std::string equation = c.text("equation", "");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string inputs = equation.substr(0, arrow) + ",";
  const std::vector<Name> terms = split(inputs, ',');
  const DType dtype = c.promoted_type({"tensors"});
  std::vector<Labelled> operands;
  std::vector<int> all;
  int widest = 0;
  for (const Item& item : c.list("tensors")) {
    const Value tensor = cast(item.read(), dtype);
    const Name term = terms.at(operands.size());
    const int ellipsis_axes = tensor.rank() - static_cast<int>(labels_of(term, 0).size());
    widest = std::max(widest, ellipsis_axes);
    operands.push_back({tensor, labels_of(term, ellipsis_axes)});
    if (std::ssize(operands.back().labels) != tensor.rank())
      fail(ErrorKind::InvalidArgument, "its equation does not fit");
    all = chained(all, operands.back().labels);
  }
  if (arrow != std::string::npos) return contract_all(operands, labels_of(Name(equation).substr(arrow + 2), widest));
  std::vector<int> output = axis_range(-widest, 0);
  for (int label = 'A'; label <= 'z'; ++label) {
    if (std::ranges::count(all, label) == 1) output.push_back(label);
  }
  return contract_all(operands, output);
}

Value tensordot(Call& c) {
  const Value a = c.self(), b = c.tensor("other");
  const Labelled left{a, axis_range(0, a.rank())};
  Labelled right{b, axis_range(a.rank(), a.rank() + b.rank())};
  const std::vector<int> own = c.axes(a.rank(), "dims_self"), others = c.axes(b.rank(), "dims_other");
  for (size_t i = 0; i < own.size(); ++i) right.labels[others.at(i)] = own[i];
  std::vector<int> output = chained(left.labels, right.labels);
  std::erase_if(output, [&](int label) { return std::ranges::count(own, label) > 0; });
  return contract_all({left, right}, output);
}

Value bilinear(Call& c) {
  const Value a = c.tensor("input1");
  const std::vector<int> batch = axis_range(1 - a.rank(), 0);
  const Value result = contract_all(
      {{a, chained(batch, {'i'})}, {c.tensor("weight"), {'o', 'i', 'j'}}, {c.tensor("input2"), chained(batch, {'j'})}},
      chained(batch, {'o'}));
  return c.has("bias") ? result + c.tensor("bias") : result;
}

Value add_summed_products(Call& c) {
  return add_to_self(c, contract_all({{c.tensor("a"), {'b', 'm', 'k'}}, {c.tensor("b"), {'b', 'k', 'n'}}}, {'m', 'n'}));
}

Value inner(Call& c) {
  const Value a = c.self(), b = c.tensor("other");
  return a.rank() == 0 || b.rank() == 0 ? multiply(a, b) : linear(a, b);
}

Value vector_dot(Call& c) {
  const auto [x, y] = broadcast(c.tensor("x"), c.tensor("y"));
  const int axis = c.axis(x.rank(), -1);
  return cast(remove_axes(sum(at_least_1d(widen(x) * widen(y)), {axis}), {axis}), x.dtype());
}

Value kronecker(Call& c) {
  Value a = c.self(), b = c.tensor("other");
  const int rank = std::max(a.rank(), b.rank());
  const Shape outside = joined(Shape(rank - a.rank(), 1), a.shape()),
              inside = joined(Shape(rank - b.rank(), 1), b.shape());
  Shape shape, a_shape, b_shape;
  for (int axis = 0; axis < rank; ++axis) {
    shape.push_back(outside[axis] * inside[axis]);
    a_shape = joined(a_shape, {outside[axis], 1});
    b_shape = joined(b_shape, {1, inside[axis]});
  }
  return reshape(multiply(reshape(a, a_shape), reshape(b, b_shape)), shape);
}

Value cross(Call& c) {
  const auto [a, b] = broadcast(c.self(), c.tensor("other"));
  const Shape shape = a.shape();
  const int axis = c.axis(a.rank(), c.op() == "cross" ? std::ranges::find(shape, Expr(3)) - shape.begin() : -1);
  require_equal(c.builder(), a.size(axis), 3);
  const auto next = [&](Value x, int by) {
    return remap_axis(cast(x, compute_type(x.dtype())), axis, 3, [&](const Expr& i) { return mod(i + by, 3); });
  };
  return cast(next(a, 1) * next(b, 2) - next(a, 2) * next(b, 1), a.dtype());
}

constexpr Operator kOperators[] = {
    {"linear", "input,weight,bias",
     [](Call& c) { return linear(c.tensor("input"), c.tensor("weight"), c.optional_tensor("bias")); }},
    {"matmul linalg_matmul mm bmm mv dot vdot", "self,other|mat2|vec|tensor",
     [](Call& c) { return product(c.self(), c.tensor("other")); }},
    {"addmm baddbmm addmv", "self,a|mat1|batch1|mat,b|mat2|batch2|vec,beta,alpha",
     [](Call& c) { return add_to_self(c, product(c.tensor("a"), c.tensor("b"))); }},
    {"addbmm", "self,a|batch1,b|batch2,beta,alpha", add_summed_products},
    {"addr", "self,vec1,vec2,beta,alpha",
     [](Call& c) { return add_to_self(c, outer(c.tensor("vec1"), c.tensor("vec2"))); }},
    {"outer ger", "self,vec2", [](Call& c) { return outer(c.self(), c.tensor("vec2")); }},
    {"inner", "self,other", inner},
    {"linalg_vecdot", "x,y,dim", vector_dot},
    {"kron", "self,other", kronecker},
    {"einsum", "equation,tensors,path", einsum},
    {"tensordot", "self,other,dims_self,dims_other", tensordot},
    {"bilinear", "input1,input2,weight,bias", bilinear},
    {"cross linalg_cross", "self,other,dim", cross},
};

}  // namespace

Operators matrix_operators() { return kOperators; }

}  // namespace cupola::lowering
