# A user's project. scripts/test-embedding copies it out of the checkout, with two of the examples.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES C CXX)

if(OWN_HEADERS)
  # Stand-ins for libraries that the project builds itself.
  add_library(fmt STATIC 06_plain_c.c)
  add_library(fmt-header-only INTERFACE)
  add_library(nlohmann_json INTERFACE)
  add_library(fmt::fmt ALIAS fmt)
  add_library(fmt::fmt-header-only ALIAS fmt-header-only)
  add_library(nlohmann_json::nlohmann_json ALIAS nlohmann_json)
  target_include_directories(fmt-header-only INTERFACE "${OWN_HEADERS}/fmt")
  target_include_directories(nlohmann_json INTERFACE "${OWN_HEADERS}/json")
endif()

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(flashjit GIT_REPOSITORY "${GIT_URL}" GIT_TAG "${GIT_TAG}")
  FetchContent_MakeAvailable(flashjit)
elseif(SOURCE)
  add_subdirectory("${SOURCE}" flashjit)
else()
  set(WANTED 0.1 CACHE STRING "The version to ask for")
  find_package(flashjit ${WANTED} REQUIRED)
endif()

add_executable(first_call 01_first_call.cpp)
target_link_libraries(first_call PRIVATE flashjit::flashjit)
