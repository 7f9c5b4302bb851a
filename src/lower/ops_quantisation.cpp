// A model's own rounding to integers. precision/own_scales.cpp recognises these formulas.
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// A number, a tensor with one value, or one with a value for each position along `axis`.
Value parameter(Call& c, Name name, Value x) {
  if (!c.has(name)) return fill_like(x, 0.0);
  const Value value = c.operand(name, x.dtype());
  return c.has("axis") && value.rank() > 0 ? along_axis(value, c.axis(x.rank(), {}, "axis"), x.rank())
                                           : reshape(value, {});
}

Value to_steps(Call& c, Value x) {
  const Value steps = unary(Op::Round, x * (1 / parameter(c, "scale", x))) + parameter(c, "zero_point", x);
  return clip(steps, parameter(c, "quant_min", x), parameter(c, "quant_max", x));
}

Value from_steps(Call& c, Value x) { return (x - parameter(c, "zero_point", x)) * parameter(c, "scale", x); }

Value fake_quantize(Call& c, Value x) { return from_steps(c, to_steps(c, x)); }

Value quantize(Call& c) { return cast(to_steps(c, widen(c.self())), c.dtype(DType::I8)); }

Value dequantize(Call& c) { return cast(from_steps(c, cast(c.self(), DType::F32)), c.dtype(DType::F32, "out_dtype")); }

constexpr Operator kOperators[] = {
    {"fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask",
     "self,scale,zero_point,quant_min,quant_max", Form::Float, fake_quantize},
    {"fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask "
     "quantized_decomposed::fake_quant_per_channel",
     "self|input,scale|scales,zero_point|zero_points,axis,quant_min,quant_max", Form::Float, fake_quantize},
    {"quantized_decomposed::quantize_per_tensor", "self|input,scale,zero_point,quant_min,quant_max,dtype", quantize},
    {"quantized_decomposed::quantize_per_channel",
     "self|input,scale|scales,zero_point|zero_points,axis,quant_min,quant_max,dtype", quantize},
    {"quantized_decomposed::dequantize_per_tensor", "self|input,scale,zero_point,quant_min,quant_max,dtype,out_dtype",
     dequantize},
    {"quantized_decomposed::dequantize_per_channel",
     "self|input,scale|scales,zero_point|zero_points,axis,quant_min,quant_max,dtype,out_dtype", dequantize},
};

}  // namespace

Operators quantisation_operators() { return kOperators; }

}  // namespace cupola::lowering
