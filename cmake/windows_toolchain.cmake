# Chooses Clang on Windows, unless the user has chosen a compiler. Only the Visual Studio generators
# take a toolset: Ninja and the others refuse one.
if(CMAKE_GENERATOR MATCHES "^Visual Studio")
  if(NOT CMAKE_GENERATOR_TOOLSET)
    set(CMAKE_GENERATOR_TOOLSET ClangCL CACHE INTERNAL "")
  endif()
elseif(NOT CMAKE_C_COMPILER AND NOT DEFINED ENV{CC})
  find_program(CMAKE_C_COMPILER NAMES clang-cl clang gcc)
endif()
