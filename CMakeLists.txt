cmake_minimum_required(VERSION 3.22)

file(STRINGS include/flashjit/version.h version REGEX "^#define FLASHJIT_VERSION_[A-Z]+ [0-9]+$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/flashjit/version.h)
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version . version)
project(flashjit VERSION ${version} LANGUAGES C CXX)

option(FLASHJIT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FLASHJIT_INSTALL "Give `cmake --install` the library" ${PROJECT_IS_TOP_LEVEL})
option(FLASHJIT_SELF_CONTAINED "Link fmt and the C++ standard library into the binaries" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
add_compile_options(-Wall -Wextra)
include(cmake/Compiler.cmake)
include(cmake/Sanitize.cmake)

find_package(Threads REQUIRED)
include(cmake/Dependencies.cmake)

if(FLASHJIT_SELF_CONTAINED)
  # Red Hat's compilers come without the static library.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ FLASHJIT_HAS_STATIC_CXX_LIBRARY)
  if(FLASHJIT_HAS_STATIC_CXX_LIBRARY)
    add_link_options(-static-libstdc++)
  else()
    message(NOTICE "flashjit: there is no libstdc++.a, so the binaries will need the shared library.")
  endif()
endif()

file(GLOB_RECURSE templates CONFIGURE_DEPENDS templates/*.cuh)
set(embedded "${PROJECT_BINARY_DIR}/generated/embedded_templates.inc")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}/templates" "-DOUTPUT=${embedded}"
          -P "${PROJECT_SOURCE_DIR}/cmake/Embed.cmake"
  DEPENDS ${templates} cmake/Embed.cmake
  COMMENT "Embedding the device templates")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS support/*.cpp generator/*.cpp cache/*.cpp runtime/*.cpp)
# Only the module that the CPU back end loads may hold LLVM.
list(FILTER sources EXCLUDE REGEX "/runtime/cpu/llvm/")

# The library with its internals visible, which the tests link against.
add_library(flashjit_internal STATIC ${sources} "${embedded}")
target_include_directories(flashjit_internal
  PUBLIC include . templates PRIVATE "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(flashjit_internal
  PUBLIC ${fmt_target} nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE flashjit_xxhash)

add_library(flashjit SHARED $<TARGET_OBJECTS:flashjit_internal>)
add_library(flashjit::flashjit ALIAS flashjit)
set_target_properties(flashjit PROPERTIES LINKER_LANGUAGE CXX)
target_compile_features(flashjit PUBLIC cxx_std_20)
target_include_directories(flashjit PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(flashjit
  PRIVATE "$<BUILD_INTERFACE:${fmt_target}>" Threads::Threads ${CMAKE_DL_LIBS})
# Hidden visibility does not reach the standard library's templates.
set(exports "${PROJECT_BINARY_DIR}/generated/exports.map")
configure_file(cmake/exports.map.in "${exports}" @ONLY)
target_link_options(flashjit PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(flashjit PROPERTIES LINK_DEPENDS "${exports}")

add_subdirectory(runtime/cpu/llvm)

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(cli)
  add_subdirectory(examples)
  add_subdirectory(benchmarks/distributed)
  add_subdirectory(benchmarks/growth)
endif()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  # A wheel cannot hold symbolic links, so there the library has only its plain name.
  include(cmake/Wheel.cmake)
else()
  set_target_properties(flashjit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  if(FLASHJIT_INSTALL)
    include(cmake/Install.cmake)
  endif()
endif()

if(FLASHJIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
