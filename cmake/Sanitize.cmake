set(FLASHJIT_SANITIZE "" CACHE STRING "Check all host code: address (with undefined) or thread")
option(FLASHJIT_FUZZ "Build the libFuzzer program; needs clang and FLASHJIT_SANITIZE=address" OFF)

if(FLASHJIT_SANITIZE STREQUAL "address")
  set(sanitizers address,undefined)
  # The standard library's own checks see an index that is wrong but still within the capacity.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
elseif(FLASHJIT_SANITIZE STREQUAL "thread")
  set(sanitizers thread)
elseif(FLASHJIT_SANITIZE)
  message(FATAL_ERROR "FLASHJIT_SANITIZE is '${FLASHJIT_SANITIZE}'; expected address or thread")
endif()

if(FLASHJIT_SANITIZE)
  add_compile_options(-fsanitize=${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  # That check reads the bytes before a function, where the CPU back end's code has no page.
  add_compile_options($<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
  # A C program that uses the library needs the sanitizers' C++ runtime too.
  add_link_options(-fsanitize=${sanitizers} "$<$<LINK_LANG_AND_ID:C,Clang>:--driver-mode=g++>")
endif()

if(FLASHJIT_FUZZ)
  if(NOT (FLASHJIT_SANITIZE STREQUAL "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"
          AND FLASHJIT_BUILD_TESTS))
    message(FATAL_ERROR "FLASHJIT_FUZZ needs clang, FLASHJIT_SANITIZE=address and the tests")
  endif()
  add_compile_options(-fsanitize=fuzzer-no-link
                      "-fsanitize-coverage-allowlist=${PROJECT_SOURCE_DIR}/tests/fuzz/covered.txt")
endif()
