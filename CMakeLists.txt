cmake_minimum_required(VERSION 3.20...4.1)
project(fastoptim LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)

# All Cython modules must see one thread pool, so the C core is a shared library beside them.
set(BUILD_SHARED_LIBS ON)
add_subdirectory(csrc)
install(TARGETS fastoptim_core LIBRARY DESTINATION fastoptim/_core RUNTIME DESTINATION fastoptim/_core)

string(REPLACE -O3 -O2 CMAKE_C_FLAGS_RELEASE "${CMAKE_C_FLAGS_RELEASE}") # no slower, and half the time
file(GLOB sources CONFIGURE_DEPENDS src/fastoptim/_core/*.pyx)

# binding=False makes plain built-in functions, which takes 100 KB off the wheel.
foreach(source ${sources})
  cmake_path(GET source STEM module)
  add_custom_command(
    OUTPUT ${module}.c
    COMMAND Python::Interpreter -m cython --depfile --warning-errors -3
            -X freethreading_compatible=True,auto_pickle=False,cdivision=True,binding=False
            "${source}" -o ${module}.c
    DEPENDS "${source}"
    DEPFILE ${module}.c.dep
    VERBATIM)
  python_add_library(${module} MODULE ${module}.c WITH_SOABI)
  set_target_properties(${module} PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden
    INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
  target_link_libraries(${module} PRIVATE fastoptim_core Python::NumPy)
  target_compile_definitions(${module} PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
  add_flags(${module} -Wall -ffp-contract=off)
  install(TARGETS ${module} DESTINATION fastoptim/_core)
endforeach()
target_compile_definitions(runtime PRIVATE FASTOPTIM_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
