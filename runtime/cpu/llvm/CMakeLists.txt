# The module that the CPU back end loads. Nothing else links LLVM.
set(FLASHJIT_CPU AUTO CACHE STRING "Build the CPU back end's LLVM module: ON, OFF or AUTO")
option(FLASHJIT_STATIC_LLVM "Link LLVM into the module, which then needs none installed" OFF)
if(NOT FLASHJIT_CPU)
  return()
endif()

# LLVM's CMake package fails outright where parts of it are not installed; llvm-config does not.
find_program(FLASHJIT_LLVM_CONFIG NAMES llvm-config-19 llvm-config-20 llvm-config-18 llvm-config-17
                                        llvm-config-16 llvm-config-15 llvm-config)

function(ask_llvm result)
  execute_process(COMMAND "${FLASHJIT_LLVM_CONFIG}" ${ARGN} OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

set(version 0)
if(FLASHJIT_LLVM_CONFIG)
  ask_llvm(version --version)
  ask_llvm(includes --includedir)
endif()
if(version VERSION_LESS 15 OR NOT EXISTS "${includes}/llvm-c/LLJIT.h")
  # Search again next time: the user may have installed it by then.
  unset(FLASHJIT_LLVM_CONFIG CACHE)
  set(level FATAL_ERROR)
  if(FLASHJIT_CPU STREQUAL "AUTO")
    set(level STATUS)
  endif()
  message(${level} "No CPU back end: it needs LLVM 15 or later with its headers (llvm-19-dev). "
                   "FLASHJIT_LLVM_CONFIG names an llvm-config that is not on the path.")
  return()
endif()

ask_llvm(folder --libdir)
if(FLASHJIT_STATIC_LLVM)
  ask_llvm(libraries --link-static --libs --system-libs orcjit native irreader passes)
else()
  ask_llvm(libraries --libs --system-libs orcjit native irreader passes)
endif()
separate_arguments(libraries UNIX_COMMAND "${libraries}")

if(FLASHJIT_STATIC_LLVM)
  # Of the other libraries that LLVM names, a JIT reaches only those that compress and colour.
  list(FILTER libraries EXCLUDE REGEX "z3|xml2")
  foreach(name z zstd tinfo)
    if("-l${name}" IN_LIST libraries)
      find_library(FLASHJIT_STATIC_${name} lib${name}.a)
      if(NOT FLASHJIT_STATIC_${name})
        message(FATAL_ERROR "Linking LLVM statically needs lib${name}.a: install zlib1g-dev, "
                            "libzstd-dev and libncurses-dev, or set FLASHJIT_CPU to OFF.")
      endif()
      list(TRANSFORM libraries REPLACE "^-l${name}$" "${FLASHJIT_STATIC_${name}}")
    endif()
  endforeach()
  add_link_options(LINKER:--no-undefined)
endif()

add_library(flashjit_llvm MODULE jit.cpp)
target_include_directories(flashjit_llvm PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(flashjit_llvm SYSTEM PRIVATE "${includes}")
target_link_directories(flashjit_llvm PRIVATE "${folder}")
target_link_libraries(flashjit_llvm PRIVATE ${libraries} Threads::Threads)
# With one exported symbol, a linked-in LLVM cannot clash with another in the process.
target_link_options(flashjit_llvm PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--as-needed,--gc-sections")
add_dependencies(flashjit_internal flashjit_llvm)
