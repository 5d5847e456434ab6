add_executable(bench_distributed main.cpp launched.cpp played.cpp workload.cpp)
target_include_directories(bench_distributed PRIVATE "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(bench_distributed PRIVATE flashjit::flashjit fmt::fmt)
