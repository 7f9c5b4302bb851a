// Compiles a .pt2 file, saves the engine, loads it again and runs it. It links neither libtorch nor Python.
//
//   cupola_example model.pt2 model.cupola cuda
#include <algorithm>
#include <cstdio>
#include <cupola/cupola.hpp>
#include <vector>

namespace {

// A real program would upload its own data. These values count 0, 1/4, ... 3/2 and start again.
cupola::Tensor make_input(const cupola::Engine& engine, const cupola_port& port) {
  cupola::Tensor tensor(engine.device(), port.dtype, {port.opt_shape, port.opt_shape + port.ndim});
  std::vector<float> values(tensor.count());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 7) / 4;
  tensor.assign(values);
  return tensor;
}

void print_first_values(const char* name, const cupola::Tensor& tensor) {
  const std::vector<float> values = tensor.to_floats();
  std::printf("%s:", name);
  for (size_t i = 0; i < std::min<size_t>(values.size(), 10); ++i) std::printf(" %.9g", values[i]);
  std::printf("\n");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::fprintf(stderr, "usage: cupola_example MODEL.pt2 ENGINE.cupola auto|cuda|cpu\n");
    return 2;
  }
  try {
    cupola::CompileOptions options;
    options.settings.set("backend", argv[3]);
    cupola::Program::load(argv[1]).compile(options).save(argv[2]);

    // A deployed program starts here.
    const cupola::Engine engine = cupola::Engine::load(argv[2], options.settings);
    std::vector<cupola::Tensor> inputs;
    for (const cupola_port& port : engine.inputs()) inputs.push_back(make_input(engine, port));
    const std::vector<cupola::Tensor> outputs = engine(inputs);

    std::printf("backend: %s\n", engine.backend().c_str());
    for (size_t i = 0; i < outputs.size(); ++i) print_first_values(engine.outputs()[i].name, outputs[i]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cupola_example: %s\n", error.what());
    return 1;
  }
}
