add_executable(bench_growth main.cpp ../distributed/workload.cpp)
target_link_libraries(bench_growth PRIVATE flashjit::flashjit ${fmt_target})
