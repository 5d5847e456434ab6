#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "flashjit/export.h"

namespace flashjit {

enum class LogLevel : std::uint8_t {
  off,
  warning,  ///< such as a cache that cannot be written
  info,     ///< the device, each compile and each read from disk
  debug,    ///< the compiler's log
};

/// Any thread may call it, several at once. It must not plan; what it throws is dropped.
using LogCallback = std::function<void(LogLevel level, const std::string& message)>;

/// Sends the process's messages up to `level` to `callback`, or without one to the standard error.
/// FLASHJIT_LOG overrides `level`. Until one of them gives a level, the only message is the warning
/// about a kernel that the compiler has made slow.
FLASHJIT_API void set_log(LogLevel level, LogCallback callback = {});

}  // namespace flashjit
