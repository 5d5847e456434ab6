add_executable(bench_distributed main.cpp documents.cpp launched.cpp played.cpp workload.cpp)
target_include_directories(bench_distributed PRIVATE "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(bench_distributed PRIVATE flashjit::flashjit CLI11::CLI11 ${fmt_target})
# The work is done in the library, and the parser's templates are slow to optimise.
target_compile_options(bench_distributed PRIVATE -O0)
