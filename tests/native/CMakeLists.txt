# The C core without Python, for sanitizers, emulators and cross-compilers. .ci/native runs it.
cmake_minimum_required(VERSION 3.20)
project(fastoptim_driver LANGUAGES C)

add_subdirectory(../../csrc core)
add_executable(driver driver.c solver_runs.c tables.c training.c workload.c)
target_link_libraries(driver PRIVATE fastoptim_core pthread)
add_flags(driver -ffp-contract=off -Wall -Wextra)
