// Lets a program that was written for Torch-TensorRT build against Cupola.
#pragma once

#include <cupola/torch.hpp>

namespace torch_tensorrt = cupola;
namespace torchtrt = cupola;
