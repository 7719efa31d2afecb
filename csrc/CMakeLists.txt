# The C core as one library. It needs no Python, so it also builds on its own.
cmake_minimum_required(VERSION 3.20)
project(fastoptim_core LANGUAGES C)

option(FASTOPTIM_WERROR "Treat compiler warnings as errors" OFF)

if(CMAKE_C_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "fastoptim needs GCC or Clang; with Visual Studio, pass -TClangCL")
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

function(add_flags target)
  set(flags ${ARGN})
  if(FASTOPTIM_WERROR)
    list(APPEND flags -Werror)
  endif()
  if(MSVC)
    list(TRANSFORM flags PREPEND "/clang:")
  endif()
  target_compile_options(${target} PRIVATE ${flags})
endfunction()

# Ask the compiler: CMAKE_SYSTEM_PROCESSOR names the host when macOS builds for the other CPU.
include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" FASTOPTIM_X86_64)

# No contraction into fused multiply-adds and no fast-math: every build gives the same bits.
set(common_flags -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(FASTOPTIM_X86_64 AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
  # Generic tuning clears and copies small structs with string instructions, which start slowly.
  list(APPEND common_flags -mtune=skylake)
endif()
if(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
  # On Windows, GCC spills AVX vectors with aligned moves to a stack that it does not align.
  list(APPEND common_flags -Wa,-muse-unaligned-vector-move)
endif()

add_library(fastoptim_core
  api/product.c api/rules.c api/step.c
  gradients/dense.c gradients/dense_rows.c gradients/rows.c
  gradients/distinct_ids.c gradients/merge_rows.c gradients/narrow_sums.c
  gradients/outer.c gradients/outer_bounds.c gradients/outer_tiles.c
  history/history.c
  kernels/dispatch.c
  layout/axes.c layout/gather.c layout/int8.c layout/walk.c
  product/matmul.c product/product.c product/store.c
  quasi_newton/bounds.c quasi_newton/dense.c quasi_newton/limited.c quasi_newton/line_search.c
  quasi_newton/memory.c quasi_newton/passes.c quasi_newton/solver.c
  rules/descriptions.c
  step/apply.c step/average.c step/check.c step/norm.c step/parts.c step/plan.c
  step/rounding_key.c step/row_clock.c step/squares.c step/step.c step/waiting.c
  threads/openmp.c threads/pool.c threads/scratch.c threads/tasks.c
  training/copy.c training/cross_entropy.c training/ewma.c
  whole_rules/adafactor.c whole_rules/lamb.c whole_rules/muon.c whole_rules/newton_schulz.c
  whole_rules/rowwise_adagrad.c whole_rules/sum.c whole_rules/whole_rule.c)
target_include_directories(fastoptim_core PUBLIC include PRIVATE .)
add_flags(fastoptim_core ${common_flags})
set_target_properties(fastoptim_core PROPERTIES
  OUTPUT_NAME fastoptim C_VISIBILITY_PRESET default WINDOWS_EXPORT_ALL_SYMBOLS ON)
if(BUILD_SHARED_LIBS AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Calls within the library stay direct, and can be inlined.
  add_flags(fastoptim_core -fno-semantic-interposition)
  target_link_options(fastoptim_core PRIVATE LINKER:-Bsymbolic)
endif()

if(WIN32)
  target_sources(fastoptim_core PRIVATE threads/os_windows.c)
else()
  find_package(Threads REQUIRED)
  target_sources(fastoptim_core PRIVATE threads/os_posix.c)
  target_link_libraries(fastoptim_core PUBLIC Threads::Threads m)
endif()

function(add_instruction_set isa)
  foreach(bits 32 64)
    set(target kernels_${isa}_float${bits})
    add_library(${target} OBJECT kernels/catch_up.c kernels/loop.c kernels/multiply.c
      history/history_kernels.c quasi_newton/vectors.c
      whole_rules/adafactor_kernels.c whole_rules/chunk_kernels.c whole_rules/lamb_kernels.c
      whole_rules/rowwise_adagrad_kernels.c)
    target_include_directories(${target} PRIVATE include .)
    target_compile_definitions(${target} PRIVATE FO_ISA=${isa} FO_BITS=${bits})
    add_flags(${target} ${common_flags} ${ARGN})
    target_sources(fastoptim_core PRIVATE $<TARGET_OBJECTS:${target}>)
  endforeach()
  target_sources(kernels_${isa}_float32 PRIVATE kernels/int8.c)
  target_sources(kernels_${isa}_float64 PRIVATE
    kernels/all_below.c kernels/rows.c kernels/sums.c kernels/table.c kernels/transpose.c
    training/cross_entropy_kernels.c training/ewma_kernels.c)
endfunction()

if(FASTOPTIM_X86_64)
  add_instruction_set(sse2)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
else()
  add_instruction_set(neon)
endif()
