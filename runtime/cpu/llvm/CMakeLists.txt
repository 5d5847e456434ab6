# The module that the CPU back end loads. Nothing else links LLVM.
set(FLASHJIT_CPU AUTO CACHE STRING "Build the CPU back end's LLVM module: ON, OFF or AUTO")
option(FLASHJIT_STATIC_LLVM "Link LLVM into the module if it can be, which then needs none installed" OFF)
if(NOT FLASHJIT_CPU)
  return()
endif()

# LLVM's CMake package fails outright where parts of it are not installed; llvm-config does not.
find_program(FLASHJIT_LLVM_CONFIG NAMES llvm-config-19 llvm-config-20 llvm-config-18 llvm-config-17
                                        llvm-config-16 llvm-config-15 llvm-config)

# Gives nothing if llvm-config fails.
function(ask_llvm result)
  execute_process(COMMAND "${FLASHJIT_LLVM_CONFIG}" ${ARGN} OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    set(answer "")
  endif()
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

# Sets `libraries` to LLVM's for this kind of linking, or to nothing if the module cannot be built so.
function(try_llvm kind)
  ask_llvm(found --link-${kind} --libs --system-libs orcjit native irreader passes)
  separate_arguments(found UNIX_COMMAND "${found}")
  if(kind STREQUAL "static")
    # Of the other libraries that LLVM names, a JIT reaches only those that compress and colour.
    list(FILTER found EXCLUDE REGEX "z3|xml2")
    foreach(name z zstd tinfo)
      find_library(FLASHJIT_STATIC_${name} lib${name}.a HINTS "${folder}")
      if(FLASHJIT_STATIC_${name})
        list(TRANSFORM found REPLACE "^-l${name}$" "${FLASHJIT_STATIC_${name}}")
      endif()
    endforeach()
  endif()

  if(found AND NOT "${folder};${found}" STREQUAL "${FLASHJIT_LLVM_THAT_LINKS}")
    file(CONFIGURE OUTPUT main.cpp CONTENT "int main() {}\n")
    try_compile(builds "${CMAKE_CURRENT_BINARY_DIR}/trial"
      SOURCES "${CMAKE_CURRENT_SOURCE_DIR}/jit.cpp" "${CMAKE_CURRENT_BINARY_DIR}/main.cpp"
      CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR};${includes}" "-DLINK_DIRECTORIES=${folder}"
      LINK_OPTIONS "LINKER:--undefined=flashjit_open_jit,--gc-sections"
      LINK_LIBRARIES ${found} Threads::Threads OUTPUT_VARIABLE log)
    if(builds)
      set(FLASHJIT_LLVM_THAT_LINKS "${folder};${found}" CACHE INTERNAL "")
    else()
      file(APPEND "${trial_log}" "${log}")
      set(found "")
    endif()
    unset(builds CACHE)
  endif()
  set(libraries "${found}" PARENT_SCOPE)
endfunction()

set(libraries "")
set(trial_log "${CMAKE_CURRENT_BINARY_DIR}/trial.log")
ask_llvm(version --version)
ask_llvm(includes --includedir)
ask_llvm(folder --libdir)
if(NOT version)
  set(problem "no llvm-config that runs was found")
elseif(version VERSION_LESS 15)
  set(problem "${FLASHJIT_LLVM_CONFIG} is of LLVM ${version}")
elseif(NOT EXISTS "${includes}/llvm-c/LLJIT.h")
  set(problem "LLVM ${version} has no headers in ${includes}")
else()
  set(problem "the module does not build with LLVM ${version} (see ${trial_log})")
  file(WRITE "${trial_log}" "")
  set(kinds shared static)
  if(FLASHJIT_STATIC_LLVM)
    list(REVERSE kinds)
  endif()
  foreach(kind IN LISTS kinds)
    try_llvm(${kind})
    if(libraries)
      message(STATUS "The CPU back end links LLVM ${version}, ${kind}")
      break()
    endif()
  endforeach()
endif()

if(NOT libraries)
  # Search again next time: the user may have installed it by then.
  unset(FLASHJIT_LLVM_CONFIG CACHE)
  set(level FATAL_ERROR)
  if(FLASHJIT_CPU STREQUAL "AUTO")
    set(level NOTICE)
  endif()
  message(${level} "flashjit: no CPU back end, since ${problem}. It needs LLVM 15 or later with its "
                   "headers (llvm-19-dev); FLASHJIT_LLVM_CONFIG names an llvm-config that is not on "
                   "the path. GPUs do not need it.")
  return()
endif()

add_library(flashjit_llvm MODULE jit.cpp)
target_include_directories(flashjit_llvm PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(flashjit_llvm SYSTEM PRIVATE "${includes}")
target_link_directories(flashjit_llvm PRIVATE "${folder}")
target_link_libraries(flashjit_llvm PRIVATE ${libraries} Threads::Threads)
# With one exported symbol, a linked-in LLVM cannot clash with another in the process.
target_link_options(flashjit_llvm PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--as-needed,--gc-sections")
if(libraries MATCHES "LLVMCore")
  target_link_options(flashjit_llvm PRIVATE LINKER:--no-undefined)
else()
  set_target_properties(flashjit_llvm PROPERTIES INSTALL_RPATH "${folder}")
endif()
add_dependencies(flashjit_internal flashjit_llvm)
