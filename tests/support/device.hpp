#pragma once

#include <string>

#include "flashjit/engine.hpp"

namespace flashjit::test {

/// Whether FLASHJIT_TEST_DEVICE is `cuda`. The other choice, and the default, is `cpu`.
bool on_gpu();

/// The engine of that device. Where a GPU is asked for and there is none, exits with status 77.
const Engine& engine();

/// Of that GPU.
std::string gpu_architecture();
int multiprocessors();

}  // namespace flashjit::test
