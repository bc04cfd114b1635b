cmake_minimum_required(VERSION 3.18)
project(opscope LANGUAGES C)

include(CheckCCompilerFlag)

option(OPSCOPE_WERROR "Treat warnings as errors" OFF)

if(WIN32)
  message(FATAL_ERROR "opscope does not run on Windows; install it under WSL.")
endif()

find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "opscope needs the C headers of ${Python_EXECUTABLE}; "
    "install python3-dev (Debian, Ubuntu) or python3-devel (Fedora, RHEL).")
endif()
find_package(Threads REQUIRED)

python_add_library(_native MODULE WITH_SOABI
  module.c rows.c scan.c tensors.c
  isa.c layout.c moments.c peak.c pool.c summary.c wide.c block_portable.c
  profile/allocations.c profile/got.c profile/hooks.c profile/profile.c profile/regions.c
  profile/signature.c profile/tape.c)

# When memory runs out, torch's exception passes through our stand-in for its allocator.
set_source_files_properties(profile/allocations.c PROPERTIES COMPILE_OPTIONS -fexceptions)

# Only files with these options may use wider instructions; isa.c decides at run time whether to
# call them.
set(AVX2 "-mavx2;-mfma;-mf16c")
set(AVX512 "-mavx512f;-mavx512dq;-mavx512bw;-mavx512vl;-mfma")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(X86 ON)
  # The newest instructions that are always compiled. Clusters often have an older system compiler.
  check_c_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
  if(NOT HAS_AVX512_BF16)
    message(FATAL_ERROR "opscope needs GCC 10 or later, and ${CMAKE_C_COMPILER} is "
      "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION}; name a newer one in CC.")
  endif()
  target_sources(_native PRIVATE block_avx2.c block_avx512.c)
  target_compile_definitions(_native PRIVATE OPSCOPE_X86)
  set_source_files_properties(block_avx2.c PROPERTIES COMPILE_OPTIONS "${AVX2}")
  set_source_files_properties(block_avx512.c PROPERTIES COMPILE_OPTIONS "${AVX512}")
endif()

include(numbers/sources.cmake)
include(int8/sources.cmake)
include(fused/sources.cmake)

set_target_properties(_native PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(_native PRIVATE -O3 -Wall -Wextra -Wshadow -Wstrict-prototypes
  $<$<BOOL:${OPSCOPE_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE m Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native DESTINATION opscope/kernels)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_subdirectory(ggml)
endif()
