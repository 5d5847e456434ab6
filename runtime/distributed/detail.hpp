#pragma once

#include "support/fail.hpp"

namespace flashjit::distributed::detail {

// This namespace would otherwise hide the rest of the library's internals.
using namespace flashjit::detail;

}  // namespace flashjit::distributed::detail
