// TorchScript files. Only these functions open the bridge, and libtorch with it.
#pragma once

#include <exception>
#include <string>

#include "commands.hpp"

namespace cupola::cli {

// The command of a wheel asks its launcher, which has Python, to find the bridge or build it.
struct BridgeWanted : std::exception {};

// Whether `compile` reads or writes TorchScript.
bool involves_torchscript(const Arguments& arguments);
// The bytes of the output.
std::string compile_with_libtorch(const Arguments& arguments);
bool is_torchscript(const std::string& path);
bool writes_engine(const Arguments& arguments);
// What Program::inspect says of a .pt2 file.
std::string inspect_torchscript(const Arguments& arguments);
// Throws unless Cupola knows each operator of arguments.method.
void check_method_support(const Arguments& arguments);

}  // namespace cupola::cli
