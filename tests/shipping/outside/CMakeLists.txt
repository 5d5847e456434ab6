# A user's project. scripts/test-embedding copies it out of the checkout, with two of the examples.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES C CXX)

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
