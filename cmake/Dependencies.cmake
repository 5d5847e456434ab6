# Each small library is the host project's target, else the system's package, else a pinned download.
# Imported targets are seen only below this folder, so none clashes with one that the host makes later.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

option(FLASHJIT_SYSTEM_LIBRARIES "Prefer the system's small libraries to the pinned ones" ON)
# Remembered, since CMake may run again from a shell without it, and a changed URL is fetched anew.
if(DEFINED ENV{FLASHJIT_ARCHIVES})
  set(FLASHJIT_ARCHIVES "$ENV{FLASHJIT_ARCHIVES}" CACHE STRING "Where the pinned archives are" FORCE)
endif()

# Makes `target` of the headers in `folder` of a release. Its own CMake files are not run.
function(flashjit_download name target repository tag folder sha256)
  set(url "https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz")
  string(REGEX REPLACE ".*/(.*) v?" "\\1-" file "${repository} ${tag}.tar.gz")
  string(TOUPPER "FETCHCONTENT_SOURCE_DIR_flashjit_${name}" unpacked)
  if(FLASHJIT_ARCHIVES)
    set(url "${FLASHJIT_ARCHIVES}/${file}")
  endif()
  if(NOT ${unpacked} AND NOT EXISTS "${FETCHCONTENT_BASE_DIR}/flashjit_${name}-src/${folder}/")
    message(NOTICE "flashjit: fetching ${url}. Without the internet, install ${name}, or put "
                   "${file} into a folder and export its full path as FLASHJIT_ARCHIVES.")
  endif()
  FetchContent_Declare(flashjit_${name} URL "${url}" URL_HASH SHA256=${sha256}
    INACTIVITY_TIMEOUT 60 SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(flashjit_${name})
  set(source "${flashjit_${name}_SOURCE_DIR}")
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE "${source}/${folder}")
  file(GLOB notice LIST_DIRECTORIES false "${source}/LICENSE*")
  set(notice_of_${name} "${notice}" PARENT_SCOPE)
endfunction()

macro(flashjit_find name version target)
  if(NOT TARGET ${target} AND FLASHJIT_SYSTEM_LIBRARIES)
    find_package(${name} ${version} CONFIG QUIET)
  endif()
endmacro()

flashjit_find(fmt 9 fmt::fmt-header-only)
if(NOT TARGET fmt::fmt-header-only)
  flashjit_download(fmt fmt::fmt-header-only fmtlib/fmt 9.1.0 include
    5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
  target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
endif()
# A static fmt is seldom position-independent, so it could not go into a shared library. From
# version 12 on, only the header-only form is sure to declare fmt::format in <fmt/core.h>.
set(fmt_target fmt::fmt-header-only)
if(TARGET fmt::fmt AND fmt_VERSION AND fmt_VERSION VERSION_LESS 12 AND NOT FLASHJIT_SELF_CONTAINED)
  get_target_property(type fmt::fmt TYPE)
  if(type STREQUAL "SHARED_LIBRARY")
    set(fmt_target fmt::fmt)
  endif()
endif()

flashjit_find(nlohmann_json 3.11 nlohmann_json::nlohmann_json)
if(NOT TARGET nlohmann_json::nlohmann_json)
  flashjit_download(nlohmann_json nlohmann_json::nlohmann_json nlohmann/json v3.11.2 include
    d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)
endif()

# Only its header is used, and most systems have no CMake package for it.
if(TARGET xxHash::xxhash)
  set(xxhash_headers "$<TARGET_PROPERTY:xxHash::xxhash,INTERFACE_INCLUDE_DIRECTORIES>")
else()
  set(xxhash_headers "")
  if(FLASHJIT_SYSTEM_LIBRARIES)
    find_path(FLASHJIT_XXHASH_INCLUDE_DIR xxhash.h)
    if(EXISTS "${FLASHJIT_XXHASH_INCLUDE_DIR}/xxhash.h")
      # Before 0.8, XXH3 gave other hashes.
      file(STRINGS "${FLASHJIT_XXHASH_INCLUDE_DIR}/xxhash.h" old REGEX "XXH_VERSION_MINOR +[0-7]$")
      if(NOT old)
        set(xxhash_headers "${FLASHJIT_XXHASH_INCLUDE_DIR}")
      endif()
    endif()
  endif()
endif()
if(xxhash_headers)
  add_library(flashjit_xxhash INTERFACE IMPORTED)
  target_include_directories(flashjit_xxhash INTERFACE "${xxhash_headers}")
else()
  flashjit_download(xxhash flashjit_xxhash Cyan4973/xxHash v0.8.1 .
    3bb6b7d6f30c591dd65aaaff1c8b7a5b94d81687998ca9400082c739a690436c)
endif()

if(PROJECT_IS_TOP_LEVEL)
  flashjit_find(CLI11 2.1 CLI11::CLI11)
  if(NOT TARGET CLI11::CLI11)
    flashjit_download(cli11 CLI11::CLI11 CLIUtils/CLI11 v2.1.2 include
      26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb)
  endif()
endif()
