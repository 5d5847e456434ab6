#pragma once

#include <array>
#include <functional>
#include <string>

#include <doctest/doctest.h>

#include "flashjit/distributed.hpp"
#include "flashjit/flashjit.hpp"

namespace flashjit::test {

using distributed::Pass;
using distributed::Schedule;

inline constexpr std::array kSchedules{Schedule::lightseq, Schedule::ring, Schedule::zigzag,
                                       Schedule::ulysses, Schedule::balanced};
inline constexpr std::array kPasses{Pass::forward, Pass::backward};

/// The message of the `Kind` that `body` throws, or a note that it threw none.
template <class Kind>
std::string error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Kind& error) {
    return error.what();
  } catch (const std::exception& error) {
    FAIL_CHECK("an error of another kind: ", std::string(error.what()));
  }
  return "no error";
}

inline void check_mentions(const std::string& message, const std::string& words) {
  CHECK_MESSAGE(message.find(words) != std::string::npos, "'", message, "' lacks '", words, "'");
}

}  // namespace flashjit::test
