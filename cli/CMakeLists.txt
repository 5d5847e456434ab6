file(READ grids.csv grids)
file(CONFIGURE OUTPUT grids.inc CONTENT "R\"(@grids@)\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS grids.csv)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# The shared library does not export support/.
add_executable(flashjit_cli ${sources} ../support/file.cpp ../support/text.cpp)
target_include_directories(flashjit_cli PRIVATE .. "${CMAKE_CURRENT_BINARY_DIR}")
set_target_properties(flashjit_cli PROPERTIES OUTPUT_NAME flashjit)
target_link_libraries(flashjit_cli
  PRIVATE flashjit::flashjit CLI11::CLI11 ${fmt_target} nlohmann_json::nlohmann_json Threads::Threads)
# The work is done in the library, and the parsers' templates are slow to optimise.
target_compile_options(flashjit_cli PRIVATE -O1)
