#pragma once

#include <string>

namespace flashjit::detail {

/// Empty if the variable is not set.
std::string environment(const char* name);

/// The same in lower case and without surrounding blanks, for variables that hold a keyword.
std::string environment_word(const char* name);

/// Unset is false. Throws InvalidArgument for a value that is neither a yes nor a no.
bool environment_flag(const char* name);

}  // namespace flashjit::detail
