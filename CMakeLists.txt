cmake_minimum_required(VERSION 3.20...4.1)
project(fastoptim LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
add_subdirectory(csrc)

set(binding "${CMAKE_CURRENT_SOURCE_DIR}/src/fastoptim/_binding/_fastoptim.pyx")
add_custom_command(
  OUTPUT _fastoptim.c
  COMMAND Python::Interpreter -m cython --depfile --warning-errors
          -I "${CMAKE_CURRENT_SOURCE_DIR}/src/fastoptim/_binding" "${binding}" -o _fastoptim.c
  DEPENDS "${binding}"
  DEPFILE _fastoptim.c.dep
  VERBATIM)

python_add_library(_fastoptim MODULE _fastoptim.c WITH_SOABI)
set_target_properties(_fastoptim PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_link_libraries(_fastoptim PRIVATE fastoptim_core Python::NumPy)
target_compile_definitions(_fastoptim PRIVATE
  NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION FASTOPTIM_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
add_flags(_fastoptim -Wall)
install(TARGETS _fastoptim DESTINATION fastoptim)
