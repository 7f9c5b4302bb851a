// Norms and softmax. They compute in F32, and find a variance in two passes, which is stable.
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

struct Standardised {
  Value value, mean, inverse_deviation;
};

Standardised standardise(Value x, const std::vector<int>& axes, double epsilon) {
  const Value centre = mean(x, axes), centred = x - centre;
  const Value inverse_deviation = unary(Op::Rsqrt, mean(square(centred), axes) + epsilon);
  return {centred * inverse_deviation, centre, inverse_deviation};
}

// `shape` lines the weight and the bias up with x.
Value affine(Call& c, Value x, const Shape& shape) {
  if (c.has("weight")) x = x * expand(reshape(c.operand("weight", x.dtype()), shape), x.shape());
  if (c.has("bias")) x = x + expand(reshape(c.operand("bias", x.dtype()), shape), x.shape());
  return cast(x, c.self().dtype());
}

Shape per_channel(Value x) { return joined({x.size(1)}, Shape(x.shape().size() - 2, 1)); }

// The native forms also return their statistics, whose type differs between devices for halves.
Item with_statistics(Call& c, Value result, const Standardised& parts, const Shape& shape) {
  if (c.op().find("native") == Name::npos || is_half(result.dtype())) return result;
  return tuple({result, reshape(parts.mean, shape), reshape(parts.inverse_deviation, shape)});
}

std::vector<int> normalised_axes(Call& c) {
  const int rank = c.self().rank();
  return axis_range(rank - static_cast<int>(c.list("normalized_shape").size()), rank);
}

Item layer_norm(Call& c) {
  const Standardised parts = standardise(widen(c.self()), normalised_axes(c), c.real("eps", 1e-5));
  return with_statistics(c, affine(c, parts.value, c.shape("normalized_shape")), parts, parts.mean.shape());
}

Value rms_norm(Call& c) {
  const Value x = widen(c.self());
  const double epsilon = c.real("eps", x.dtype() == DType::F64 ? 0x1p-52 : 0x1p-23);
  return affine(c, x * unary(Op::Rsqrt, mean(square(x), normalised_axes(c)) + epsilon), c.shape("normalized_shape"));
}

Item group_norm(Call& c) {
  const Value x = widen(c.self());
  const Expr groups = c.size("num_groups");
  const Shape split = {x.size(0), groups, divide_evenly(c.builder(), x.size(1), groups)};
  const Standardised parts = standardise(reshape(x, joined(split, sizes_between(x, 2, x.rank()))),
                                         axis_range(2, x.rank() + 1), c.real("eps", 1e-5));
  return with_statistics(c, affine(c, reshape(parts.value, x.shape()), per_channel(x)), parts, {x.size(0), groups});
}

// The scale and the shift depend on constants alone, so passes fold them, into a convolution where there is one.
Value with_running_statistics(Call& c) {
  const Value x = widen(c.self());
  const auto vector = [&](Name name) { return conform(c.operand(name, x.dtype()), {x.size(1)}); };
  Value scale = 1 / unary(Op::Sqrt, vector("running_var") + c.real("eps"));
  if (c.has("weight")) scale = scale * vector("weight");
  Value shift = -(vector("running_mean") * scale);
  if (c.has("bias")) shift = shift + vector("bias");
  return cast(x * along_axis(scale, 1, x.rank()) + along_axis(shift, 1, x.rank()), c.self().dtype());
}

Item batch_or_instance_norm(Call& c) {
  if (!c.flag("training")) return with_running_statistics(c);
  if (c.has("running_mean")) refuse_training();
  const Value x = widen(c.self());
  std::vector<int> axes = axis_range(2, x.rank());
  if (c.op() != "instance_norm") axes.insert(axes.begin(), 0);
  const Standardised parts = standardise(x, axes, c.real("eps"));
  return with_statistics(c, affine(c, parts.value, per_channel(x)), parts, {x.size(1)});
}

template <Value (*formula)(Value, int)>
Value along_dim(Call& c) {
  const DType dtype = c.dtype(c.flag("half_to_float") ? DType::F32 : c.self().dtype());
  const Value x = at_least_1d(widen(cast(c.self(), dtype)));
  return cast(reshape(formula(x, c.axis(x.rank())), c.alias()->shape()), dtype);
}

std::vector<int> all_axes_but(int kept, int rank) {
  std::vector<int> axes = axis_range(0, rank);
  std::erase(axes, kept);
  return axes;
}

// An axis of -1 means the norm of the whole tensor.
Value weight_norm(Call& c, Value v) {
  const Value length = vector_norm(v, 2, all_axes_but(static_cast<int>(c.integer("dim", 0)), v.rank()));
  return v * (c.operand("g", v.dtype()) / length);
}

Value renorm(Call& c, Value x) {
  const Value length = vector_norm(x, c.real("p"), all_axes_but(c.axis(x.rank()), x.rank()));
  return x * where(less(c.real("maxnorm"), length), c.real("maxnorm") / (length + 1e-7), 1.0);
}

constexpr Operator kOperators[] = {
    {"layer_norm native_layer_norm", "self|input,normalized_shape,weight,bias,eps,cudnn_enable", layer_norm},
    {"rms_norm _fused_rms_norm", "self|input,normalized_shape,weight,eps", rms_norm},
    {"group_norm", "self|input,num_groups,weight,bias,eps,cudnn_enabled", group_norm},
    {"native_group_norm", "self|input,weight,bias,N,C,HxW,num_groups|group,eps", group_norm},
    {"batch_norm instance_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
     "cudnn_batch_norm",
     "self|input,weight,bias,running_mean,running_var,training|use_input_stats,momentum|exponential_average_factor,"
     "eps|epsilon,cudnn_enabled",
     batch_or_instance_norm},
    {"_native_batch_norm_legit_no_training _batch_norm_no_update",
     "self|input,weight,bias,running_mean,running_var,momentum,eps", with_running_statistics},
    {"softmax special_softmax", "self,dim,dtype", along_dim<softmax>},
    {"_softmax", "self,dim,half_to_float", along_dim<softmax>},
    {"_safe_softmax", "self,dim,dtype", along_dim<safe_softmax>},
    {"log_softmax special_log_softmax", "self,dim,dtype", along_dim<log_softmax>},
    {"_log_softmax", "self,dim,half_to_float", along_dim<log_softmax>},
    {"_weight_norm _weight_norm_interface", "self|v,g,dim", Form::Float, weight_norm},
    {"renorm", "self,p,dim,maxnorm", Form::Float, renorm},
};

}  // namespace

Operators normalisation_operators() { return kOperators; }

}  // namespace cupola::lowering
