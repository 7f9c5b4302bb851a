// Compiling a method, as each of the bridge's interfaces asks for it.
#pragma once

#include "spec.hpp"

namespace cupola::bridge {

// A frozen copy of the module, whose forward is the compiled method.
jit::Module compile_method(const jit::Module& module, const std::string& method, const Job& job);
// The bytes of the one engine that the method must compile to.
std::string convert_method(const jit::Module& module, const std::string& method, const Job& job);
// What cupola_program_inspect says of the method's outermost block.
std::string inspect_method(const jit::Module& module, const std::string& method, const Job& job);

jit::Module module_of(Engine engine, const std::vector<std::string>& input_names,
                      const std::vector<std::string>& output_names);

}  // namespace cupola::bridge
