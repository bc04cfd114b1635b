target_sources(_native PRIVATE
  int8/arena.c int8/bindings.c int8/conv.c int8/cpu.c int8/linear.c int8/packing.c int8/table.c)

# A multiply-add that the compiler fused would round inputs to other codes than torch does.
function(add_int8_kernels file options)
  target_sources(_native PRIVATE ${file})
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${options};-ffp-contract=off")
endfunction()

if(X86)
  add_int8_kernels(int8/kernels_avx2.c "${AVX2}")
  add_int8_kernels(int8/kernels_vnni.c "${AVX512};-mavx512vnni")
  add_int8_kernels(int8/kernels_vnni_bf16.c "${AVX512};-mavx512vnni;-mavx512bf16")
  check_c_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    add_int8_kernels(int8/kernels_avxvnni.c "${AVX2};-mavxvnni")
    set_source_files_properties(int8/cpu.c PROPERTIES COMPILE_DEFINITIONS OPSCOPE_AVX_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduling hoists loads until the sums no longer fit in registers.
  add_int8_kernels(int8/kernels_dotprod.c
    "-march=armv8.2-a+dotprod;$<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>")
  set_source_files_properties(int8/cpu.c PROPERTIES COMPILE_DEFINITIONS OPSCOPE_DOTPROD)
endif()
