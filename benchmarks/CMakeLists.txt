add_executable(cpu_limits cpu_limits.cpp)
tenon_configure(cpu_limits)
target_link_libraries(cpu_limits PRIVATE tenon)
# A limit is the machine's, so this program is built for it and may fuse multiply-adds.
target_compile_options(cpu_limits PRIVATE -march=native -ffp-contract=fast)

add_executable(scheduler_benchmark scheduler.cpp)
tenon_configure(scheduler_benchmark)
target_link_libraries(scheduler_benchmark PRIVATE tenon)
