// What every function of the C interface needs: its handles, and the crossing of errors, structs and results.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>
#include <span>
#include <string_view>
#include <vector>

#include "cupola/cupola.h"
#include "import/aten_graph.hpp"
#include "ir/error.hpp"
#include "runtime/model.hpp"

struct cupola_settings {
  cupola::Settings values;
};

struct cupola_program {
  cupola::aten::Program program;
  std::shared_ptr<void> borrowed;  // calls the export's `release`, once its tensors are let go too
};

// One method of a model, with the state of one sequence.
struct cupola_engine {
  cupola_engine(cupola::Blueprint blueprint, const cupola::Settings& settings, const cupola::Progress& progress);
  // With no state, it begins a new sequence.
  cupola_engine(std::shared_ptr<cupola::Model> its_model, size_t its_method, std::shared_ptr<cupola::State> its_state);

  // See Model::engine.
  std::shared_ptr<const cupola::Engine> engine() const { return model->engine(method); }
  const cupola::Signature& signature() const { return model->method(method).signature; }

  std::shared_ptr<cupola::Model> model;
  size_t method;
  std::shared_ptr<cupola::State> state;  // null where the model has none
  std::string backend_name;
  std::vector<std::vector<const char*>> symbolic;  // for each input, then each output
};

namespace cupola::api {

struct Cancelled : std::exception {
  const char* what() const noexcept override { return "a callback cancelled the call"; }
};

// Records the exception that is being handled as this thread's last error.
cupola_status report_exception() noexcept;

template <class Body>
cupola_status guarded(const Body& body) noexcept {
  try {
    body();
    return CUPOLA_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(ErrorKind::InvalidArgument, "`{}` is null", name);
  return pointer;
}

template <class T>
std::span<T> required(T* first, size_t count, std::string_view name) {
  return {count > 0 ? required(first, name) : first, count};
}

// A newer caller's struct may be longer than ours, as long as it leaves the fields that we do not know at zero.
template <class T>
const T& sized(const T* given, std::string_view name) {
  const size_t size = required(given, name)->struct_size;
  if (size < sizeof(T)) fail(ErrorKind::InvalidArgument, "`{}`: struct_size is {}, not {}", name, size, sizeof(T));
  const std::string_view bytes(reinterpret_cast<const char*>(given), size);
  if (bytes.find_first_not_of('\0', sizeof(T)) != std::string_view::npos) {
    fail(ErrorKind::Unsupported, "`{}` sets a field that this version of Cupola does not have", name);
  }
  return *given;
}

const Settings& settings_or_defaults(const cupola_settings* settings);
void deliver(std::string_view bytes, cupola_write_fn write, void* user);

}  // namespace cupola::api
