# Stops here with one sentence, and not later with pages of errors from templates.
include(CheckCXXSourceCompiles)

string(CONCAT advice "flashjit needs GCC 11, or Clang 16 with a C++ library as recent, or later ones. "
  "Name one in the variables CC and CXX, and start again with an empty build folder.")
set(oldest_GNU 11)
set(oldest_Clang 16)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}. ${advice}")
endif()

# A new Clang may take its library from an old GCC.
check_cxx_source_compiles("#include <bit>\nint main() { return std::bit_cast<int>(0U); }"
  FLASHJIT_HAS_CXX20_LIBRARY)
if(NOT FLASHJIT_HAS_CXX20_LIBRARY)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} cannot build a program that uses C++20's library. ${advice}")
endif()
