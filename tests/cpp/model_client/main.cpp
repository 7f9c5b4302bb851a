// Uses cupola/model.hpp as a program would, and prints the first element of each result. test_state.py runs it.
#include <cupola/model.hpp>
#include <iostream>

int main(int /*count*/, char** arguments) try {
  const std::string folder = arguments[1];
  cupola::Settings settings;
  settings.set("backend", arguments[2]);
  const auto add = cupola::Program::load(folder + "/add.pt2"), read = cupola::Program::load(folder + "/read.pt2");
  cupola::compile_methods({{"add", add}, {"read", read}}, settings).save(folder + "/both.cupola");

  const cupola::Engine engine = cupola::Engine::load(folder + "/both.cupola", settings);
  for (const std::string& name : cupola::method_names(engine)) std::cout << name << ' ';
  for (const auto& [name, type] : cupola::weights(engine)) std::cout << name << ':' << type.shape[0] << ' ';
  const cupola::Tensor x(engine.device(), cupola::dtype("float32"), {2}), scale(engine.device(), x.dtype(), {2});
  x.assign({1, 1});
  scale.assign({5, 5});
  const auto call = [&](const cupola::Engine& method) { std::cout << method({x})[0].to_floats()[0] << ' '; };

  const cupola::Engine reader = cupola::method(engine, "read"), other = cupola::new_sequence(reader);
  call(engine);
  call(reader);
  call(other);
  call(cupola::refit_copy(engine, {{"scale", scale.view()}}));
  call(engine);
  cupola::refit(engine, {{"scale", scale.view()}});
  call(reader);
  call(other);
  cupola::refit(engine, add);
  call(reader);
  cupola::refit(engine, {{"scales", scale.view()}});
} catch (const cupola::Error& error) {
  std::cout << error.what();
}
