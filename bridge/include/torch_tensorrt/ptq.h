#pragma once

#include <torch_tensorrt/torch_tensorrt.h>

#include <cupola/ptq.hpp>
