#include "own_tensors.hpp"

#include <ATen/ops/empty.h>

#include <map>

namespace cupola::bridge {
namespace {

// Tensors that share memory have copies that do.
class TensorCopier {
 public:
  void copy_constants(jit::Block* block) {
    for (jit::Node* node : block->nodes()) {
      copy_constant(node);
      for (jit::Block* inner : node->blocks()) copy_constants(inner);
    }
  }

  void copy_attributes(c10::ivalue::Object& module) {
    for (size_t i = 0; i < module.slots().size(); ++i) {
      const c10::IValue value = module.getSlot(i);
      value.isModule() ? copy_attributes(*value.toObject()) : module.setSlot(i, copy_value(value));
    }
  }

 private:
  void copy_constant(jit::Node* node) {
    if (node->kind() != c10::prim::Constant || !node->hasAttribute(c10::attr::value)) return;
    const jit::AttributeKind kind = node->kindOf(c10::attr::value);
    if (kind == jit::AttributeKind::t) node->t_(c10::attr::value, copy_tensor(node->t(c10::attr::value)));
    if (kind == jit::AttributeKind::ival) node->ival_(c10::attr::value, copy_value(node->ival(c10::attr::value)));
  }

  at::Tensor copy_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested() || tensor.is_conj() ||
        tensor.is_neg()) {
      return tensor.clone();
    }
    auto& [original, bytes] = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!bytes.defined()) {
      original = tensor.storage();
      bytes = at::empty({0}, tensor.options().dtype(at::kByte)).set_(original).clone();
    }
    return at::empty({0}, tensor.options())
        .set_(bytes.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }

  c10::IValue copy_value(const c10::IValue& value) {
    if (!value.isTensor() && !value.isList() && !value.isTuple() && !value.isGenericDict()) return value;
    if (const auto found = values_.find(value); found != values_.end()) return found->second;
    const c10::IValue copy = value.isTensor() ? c10::IValue(copy_tensor(value.toTensor())) : copy_container(value);
    return values_.emplace(value, copy).first->second;
  }

  c10::IValue copy_container(const c10::IValue& value) {
    if (value.isTuple()) {
      std::vector<c10::IValue> items;
      for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(copy_value(item));
      return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
    }
    if (value.isList()) {
      const c10::impl::GenericList list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i) list.set(i, copy_value(list.get(i)));
      return list;
    }
    const c10::impl::GenericDict dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(copy_value(entry.value()));
    return dict;
  }

  // Each original is held, so that no other takes its address.
  std::map<const c10::StorageImpl*, std::pair<c10::Storage, at::Tensor>> storages_;
  c10::IValue::HashIdentityIValueMap values_;
};

}  // namespace

void copy_tensors(const jit::Module& module) {
  TensorCopier copier;
  copier.copy_attributes(*module._ivalue());
  for (const jit::Method& method : module.get_methods()) copier.copy_constants(method.graph()->block());
}

}  // namespace cupola::bridge
