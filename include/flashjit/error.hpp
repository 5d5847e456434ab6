#pragma once

#include <stdexcept>

#include "flashjit/export.h"

namespace flashjit {

/// The base of everything that the library throws.
class FLASHJIT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's mistake. The message names the offending value and what would be accepted.
class FLASHJIT_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The machine lacks something, or the driver, a compiler or a peer failed.
class FLASHJIT_API PlatformError : public Error {
 public:
  using Error::Error;
};

/// A bug in flashjit.
class FLASHJIT_API InternalError : public Error {
 public:
  using Error::Error;
};

}  // namespace flashjit
