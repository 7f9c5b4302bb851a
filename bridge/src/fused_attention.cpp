#include "fused_attention.hpp"

#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/csrc/jit/passes/inliner.h>

namespace cupola::bridge {
namespace {

// Each function that is named after an operator has its parameters.
constexpr const char* kDefinitions = R"(
def split_heads(x, weight, bias, heads: int):
    return torch.linear(x, weight, bias).view(x.size(0), x.size(1), heads, x.size(2) // heads).transpose(1, 2)

def attend(query, key, value, width: int, heads: int, in_weight, in_bias, out_weight, out_bias):
    q = split_heads(query, in_weight[:width], in_bias[:width], heads)
    k = split_heads(key, in_weight[width:2 * width], in_bias[width:2 * width], heads)
    v = split_heads(value, in_weight[2 * width:], in_bias[2 * width:], heads)
    mixed = torch.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(query.size(0), query.size(1), width)
    weights = torch.softmax(torch.matmul(q * float(width // heads) ** -0.5, k.transpose(2, 3)), -1)
    return torch.linear(mixed, out_weight, out_bias), weights

def _native_multi_head_attention(query, key, value, width: int, heads: int, in_weight, in_bias, out_weight, out_bias,
                                 mask: Optional[Tensor], needs_weights: bool, averages: bool, kind: Optional[int]):
    # This call is dropped where nothing uses it. Weights that were not asked for are its undefined tensor.
    result, weights = torch._native_multi_head_attention(query, key, value, width, heads, in_weight, in_bias, out_weight,
                                                         out_bias, mask, needs_weights, averages, kind)
    if mask is None and not query.is_nested:
        result, each_head = attend(query, key, value, width, heads, in_weight, in_bias, out_weight, out_bias)
        if needs_weights:
            weights = each_head.mean(1) if averages else each_head
    return result, weights

def _transformer_encoder_layer_fwd(x, width: int, heads: int, in_weight, in_bias, out_weight, out_bias, uses_gelu: bool,
                                   norms_first: bool, eps: float, scale_1, shift_1, scale_2, shift_2, up_weight,
                                   up_bias, down_weight, down_bias, mask: Optional[Tensor], kind: Optional[int]):
    if mask is None and not x.is_nested:
        y = torch.layer_norm(x, [width], scale_1, shift_1, eps) if norms_first else x
        x = x + attend(y, y, y, width, heads, in_weight, in_bias, out_weight, out_bias)[0]
        if norms_first:
            y = torch.layer_norm(x, [width], scale_2, shift_2, eps)
        else:
            x = torch.layer_norm(x, [width], scale_1, shift_1, eps)
            y = x
        y = torch.linear(y, up_weight, up_bias)
        # On a GPU the operator has cuBLAS's GELU, which is the approximate one.
        y = torch.gelu(y, approximate="tanh" if x.is_cuda else "none") if uses_gelu else torch.relu(y)
        x = x + torch.linear(y, down_weight, down_bias)
        result = x if norms_first else torch.layer_norm(x, [width], scale_2, shift_2, eps)
    else:
        result = torch._transformer_encoder_layer_fwd(x, width, heads, in_weight, in_bias, out_weight, out_bias,
                                                      uses_gelu, norms_first, eps, scale_1, shift_1, scale_2, shift_2,
                                                      up_weight, up_bias, down_weight, down_bias, mask, kind)
    return result
)";

void find_fused_attention(jit::Block* block, std::vector<jit::Node*>& found) {
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) find_fused_attention(inner, found);
    if (is_fused_attention(node)) found.push_back(node);
  }
}

// So that messages and torch_executed_modules know its module.
void take_origin(jit::Node* node, jit::Node* origin) {
  node->copyMetadata(origin);
  for (jit::Block* block : node->blocks()) {
    for (jit::Node* inner : block->nodes()) take_origin(inner, origin);
  }
}

}  // namespace

bool is_fused_attention(const jit::Node* node) {
  const std::string_view name = node->kind().toQualString();
  return name == "aten::_native_multi_head_attention" || name == "aten::_transformer_encoder_layer_fwd";
}

std::shared_ptr<jit::Graph> without_fused_attention(jit::Graph& graph) {
  std::shared_ptr<jit::Graph> copy = graph.copy();
  std::vector<jit::Node*> found;
  find_fused_attention(copy->block(), found);
  if (found.empty()) return copy;
  const jit::CompilationUnit definitions(kDefinitions);
  for (jit::Node* node : found) {
    jit::Graph& body = *jit::toGraphFunction(definitions.get_function(node->kind().toUnqualString())).graph();
    jit::Inline(body);
    const jit::WithInsertPoint before(node);
    jit::Node* previous = node->prev();
    jit::Value* result = jit::insertGraph(*copy, body, node->inputs()).at(0);
    jit::Node* last = node->outputs().size() == 1 ? nullptr : copy->insertNode(copy->createTupleUnpack(result));
    last ? node->replaceAllUsesWith(last) : node->output()->replaceAllUsesWith(result);
    for (jit::Node* made = previous->next(); made != node; made = made->next()) take_origin(made, node);
    node->destroy();
  }
  return copy;
}

}  // namespace cupola::bridge
