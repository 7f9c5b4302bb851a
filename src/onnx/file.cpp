// Writes a model with protobuf-c, through the code that it generates from ONNX's own schema.
#include <array>
#include <deque>
#include <ostream>

#include "ir/error.hpp"
#include "onnx/model.hpp"
#include "platform/files.hpp"

#ifdef CUPOLA_HAS_PROTOBUF
#include <onnx.pb-c.h>
#endif

namespace cupola::onnx {
namespace {

size_t bytes_of(const Weight& weight) { return Tensor{weight.dtype, weight.shape, nullptr}.bytes(); }

}  // namespace

// By number, since older schemas lack the name of the 8-bit float.
int64_t type_code(DType dtype) {
  constexpr std::array kCodes = {9, 2, 3, 5, 6, 7, 17, 10, 16, 1, 11};  // in the order of DType
  static_assert(kCodes.size() == static_cast<size_t>(DType::F64) + 1);
  return kCodes.at(static_cast<size_t>(dtype));
}

size_t weight_bytes(const Model& model) {
  size_t bytes = 0;
  for (const auto& [id, weight] : model.weights) bytes += bytes_of(weight);
  return bytes;
}

#ifdef CUPOLA_HAS_PROTOBUF

namespace {

// Parsers need the values of small constants, such as shapes, before they read any other file.
constexpr size_t kLeastExternalBytes = 1024;
constexpr size_t kExternalAlignment = 4096;

// The file of external data.
struct DataFile {
  std::string name;
  std::ostream& out;
  size_t size = 0;
};

// The messages of one model. They point into it, and into this object.
class Messages {
 public:
  // Writes the large weights to `data`, if there is one, and lets each go before it computes the next.
  Messages(const Model& model, DataFile* data) : model_(model), root_(make(onnx__model_proto__init)) {
    root_->has_ir_version = 1;
    root_->ir_version = model.opset > 20 ? 10 : 9;
    root_->producer_name = text("Cupola");
    root_->producer_version = text(CUPOLA_VERSION);
    auto* opset = make(onnx__operator_set_id_proto__init);
    opset->domain = text("");
    opset->has_version = 1;
    opset->version = model.opset;
    set(root_->n_opset_import, root_->opset_import, std::vector{opset});
    set(root_->n_metadata_props, root_->metadata_props, entries(model.metadata));
    root_->graph = graph(model.main);
    std::vector<Onnx__TensorProto*> weights;
    weights.reserve(model.weights.size());
    for (const auto& [id, weight] : model.weights) weights.push_back(tensor(id, weight, data));
    set(root_->graph->n_initializer, root_->graph->initializer, std::move(weights));
  }

  const Onnx__ModelProto* root() const { return root_; }

 private:
  template <class T>
  T* keep(T value) {
    auto kept = std::make_shared<T>(std::move(value));
    kept_.push_back(kept);
    return kept.get();
  }
  template <class T>
  T* make(void (*initialise)(T*)) {
    T* message = keep(T{});
    initialise(message);
    return message;
  }
  template <class T>
  void set(size_t& count, T*& field, std::vector<T> values) {
    count = values.size();
    field = keep(std::move(values))->data();
  }
  char* text(std::string value) { return keep(std::move(value))->data(); }
  char* name(int id) { return text(id < 0 ? "" : model_.names.at(id)); }

  std::vector<Onnx__StringStringEntryProto*> entries(const std::map<std::string, std::string>& pairs) {
    std::vector<Onnx__StringStringEntryProto*> list;
    for (const auto& [key, value] : pairs) {
      list.push_back(make(onnx__string_string_entry_proto__init));
      list.back()->key = text(key);
      list.back()->value = text(value);
    }
    return list;
  }

  Onnx__TensorProto* tensor(int id, const Weight& weight, DataFile* data) {
    auto* message = make(onnx__tensor_proto__init);
    message->name = name(id);
    message->has_data_type = 1;
    message->data_type = static_cast<int32_t>(type_code(weight.dtype));
    set(message->n_dims, message->dims, weight.shape);
    const Tensor values = weight.make();
    if (data == nullptr || values.bytes() < kLeastExternalBytes) {
      message->has_raw_data = 1;
      message->raw_data = {values.bytes(), reinterpret_cast<uint8_t*>(keep(values)->data.get())};
      return message;
    }
    const size_t padding = (kExternalAlignment - data->size % kExternalAlignment) % kExternalAlignment;
    const size_t offset = data->size + padding;
    data->out << std::string(padding, '\0')
              << std::string_view(reinterpret_cast<const char*>(values.data.get()), values.bytes());
    data->size = offset + values.bytes();
    message->has_data_location = 1;
    message->data_location = ONNX__TENSOR_PROTO__DATA_LOCATION__EXTERNAL;
    set(message->n_external_data, message->external_data,
        entries({{"location", data->name},
                 {"offset", std::to_string(offset)},
                 {"length", std::to_string(values.bytes())}}));
    return message;
  }

  std::vector<Onnx__ValueInfoProto*> ports(const std::vector<Wire>& wires) {
    std::vector<Onnx__ValueInfoProto*> list;
    for (const Wire& wire : wires) {
      std::vector<Onnx__TensorShapeProto__Dimension*> sizes;
      for (const Expr& size : wire.shape) {
        auto* dimension = sizes.emplace_back(make(onnx__tensor_shape_proto__dimension__init));
        if (size.is_constant()) {
          dimension->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE;
          dimension->dim_value = size.constant();
        } else {
          dimension->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM;
          dimension->dim_param = text(to_string(size, [&](const Atom& atom) { return model_.symbols.at(atom.id); }));
        }
      }
      auto* type = make(onnx__type_proto__tensor__init);
      type->has_elem_type = 1;
      type->elem_type = static_cast<int32_t>(type_code(wire.dtype));
      type->shape = make(onnx__tensor_shape_proto__init);
      set(type->shape->n_dim, type->shape->dim, std::move(sizes));
      auto* port = list.emplace_back(make(onnx__value_info_proto__init));
      port->name = name(wire.id);
      port->type = make(onnx__type_proto__init);
      port->type->value_case = ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE;
      port->type->tensor_type = type;
    }
    return list;
  }

  Onnx__AttributeProto* attribute(const std::string& key, const Attribute& value) {
    auto* message = make(onnx__attribute_proto__init);
    message->name = text(key);
    message->has_type = 1;
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT;
      message->has_i = 1;
      message->i = *integer;
    } else if (const auto* real = std::get_if<float>(&value)) {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT;
      message->has_f = 1;
      message->f = *real;
    } else if (const auto* word = std::get_if<std::string>(&value)) {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRING;
      message->has_s = 1;
      message->s = {word->size(), reinterpret_cast<uint8_t*>(text(*word))};
    } else if (const auto* integers = std::get_if<std::vector<int64_t>>(&value)) {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INTS;
      set(message->n_ints, message->ints, *integers);
    } else {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__GRAPH;
      message->g = graph(*std::get<std::shared_ptr<Body>>(value));
    }
    return message;
  }

  Onnx__NodeProto* node(const Operation& operation) {
    auto* message = make(onnx__node_proto__init);
    message->op_type = text(operation.type);
    message->name = name(operation.outputs[0].id);
    std::vector<char*> inputs, outputs;
    std::vector<Onnx__AttributeProto*> attributes;
    for (const int id : operation.inputs) inputs.push_back(name(id));
    for (const Wire& output : operation.outputs) outputs.push_back(name(output.id));
    for (const auto& [key, value] : operation.attributes) attributes.push_back(attribute(key, value));
    set(message->n_input, message->input, std::move(inputs));
    set(message->n_output, message->output, std::move(outputs));
    set(message->n_attribute, message->attribute, std::move(attributes));
    return message;
  }

  Onnx__GraphProto* graph(const Body& body) {
    auto* message = make(onnx__graph_proto__init);
    message->name = text(&body == &model_.main ? "main" : "body of " + model_.names.at(body.outputs.at(0).id));
    std::vector<Onnx__NodeProto*> nodes;
    for (const Operation& operation : body.operations) nodes.push_back(node(operation));
    set(message->n_node, message->node, std::move(nodes));
    set(message->n_input, message->input, ports(body.inputs));
    set(message->n_output, message->output, ports(body.outputs));
    return message;
  }

  const Model& model_;
  std::deque<std::shared_ptr<void>> kept_;
  Onnx__ModelProto* root_;
};

void write(const Messages& messages, std::ostream& out) {
  struct Sink : ProtobufCBuffer {
    std::ostream* out;
  };
  const auto append = [](ProtobufCBuffer* buffer, size_t size, const uint8_t* bytes) {
    static_cast<Sink*>(buffer)->out->write(reinterpret_cast<const char*>(bytes), static_cast<std::streamsize>(size));
  };
  Sink sink{{append}, &out};
  onnx__model_proto__pack_to_buffer(messages.root(), &sink);
}

}  // namespace

void require_protobuf() {}

std::string serialise(const Model& model) {
  const Messages messages(model, nullptr);
  std::string bytes(onnx__model_proto__get_packed_size(messages.root()), '\0');
  onnx__model_proto__pack(messages.root(), reinterpret_cast<uint8_t*>(bytes.data()));
  return bytes;
}

// Neither file takes the place of an old one until both have been written.
void save(const Model& model, const std::filesystem::path& path, size_t most_inline_bytes) {
  write_atomically(path, [&](std::ostream& out) {
    if (weight_bytes(model) <= most_inline_bytes) return write(Messages(model, nullptr), out);
    const std::filesystem::path beside = std::filesystem::path(path) += ".data";
    write_atomically(beside, [&](std::ostream& data) {
      DataFile file{to_utf8(beside.filename()), data};
      write(Messages(model, &file), out);
      if (!out.flush()) fail(ErrorKind::BadFile, "cannot write '{}'", to_utf8(path));
    });
  });
}

#else

void require_protobuf() {
  fail(ErrorKind::Unavailable,
       "this build of Cupola has no ONNX export, which needs protobuf-c's compiler, protoc-c. Install it (on Debian "
       "and Ubuntu: protobuf-c-compiler, libprotobuf-c-dev and libonnx-dev) and build Cupola again");
}

std::string serialise(const Model& /*model*/) {
  require_protobuf();
  return {};
}

void save(const Model& /*model*/, const std::filesystem::path& /*path*/, size_t /*most_inline_bytes*/) {
  require_protobuf();
}

#endif

}  // namespace cupola::onnx
