#pragma once

#include <string>

#include <doctest/doctest.h>

#include "flashjit/dsl.hpp"
#include "flashjit/error.hpp"
#include "flashjit/variant.hpp"
#include "generator/expr/node.hpp"

#define CHECK_REFUSED(action, message) \
  CHECK_THROWS_WITH_AS((void)(action), doctest::Contains(message), flashjit::InvalidArgument)

namespace flashjit::test {

inline void check_same(const Expr& actual, const Expr& expected) {
  INFO(actual.str(), "  against  ", expected.str());
  CHECK(detail::same(actual, expected));
}

}  // namespace flashjit::test
