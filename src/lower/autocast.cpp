#include "lower/autocast.hpp"

#include <algorithm>

namespace cupola::lowering {
namespace {

// Operators that are missing here keep their types. The check against recorded types refuses any that should not.
constexpr Name kLowered =
    "_convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu addmm addbmm baddbmm "
    "matmul mm bmm linear einsum linalg_vecdot scaled_dot_product_attention";
constexpr Name kLoweredOnCuda = "convolution addmv addr mv lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell";
constexpr Name kWidened = "cdist mse_loss l1_loss smooth_l1_loss huber_loss nll_loss kl_div prod";
constexpr Name kWidenedOnCuda =
    "acos asin cosh exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm native_layer_norm "
    "rms_norm group_norm frobenius_norm cosine_similarity dist pdist renorm logsumexp softmax log_softmax cumprod "
    "cumsum linalg_vector_norm sum norm upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d "
    "upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d";
constexpr Name kWidenedOnCpu =
    "avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d grid_sampler grid_sampler_2d grid_sampler_3d trace "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d";

void cast_floats(Item& item, DType dtype) {
  if (auto* items = std::get_if<Item::List>(&item.value)) {
    for (Item& element : *items) cast_floats(element, dtype);
  } else if (const auto* tensor = item.get<TensorRef>()) {
    const DType from = (*tensor)->dtype();
    if (is_float(from) && from != DType::F64 && from != dtype) item = Alias(cast(item.read(), dtype), std::nullopt);
  }
}

}  // namespace

void apply_autocast(Call& call, DType low, Name device) {
  const bool cuda = device == "cuda";
  const auto among = [&](Name names) { return std::ranges::count(split(names, ' '), call.op()) > 0; };
  if (among("lstm gru rnn_tanh rnn_relu")) {
    fail(ErrorKind::Unsupported, "under autocast its precision depends on the library that PyTorch picks");
  }
  const bool lowered = among(kLowered) || (cuda && among(kLoweredOnCuda));
  if (!lowered && !among(kWidened) && !among(cuda ? kWidenedOnCuda : kWidenedOnCpu)) return;
  for (Call::Argument& argument : call.arguments()) cast_floats(argument.item, lowered ? low : DType::F32);
}

}  // namespace cupola::lowering
