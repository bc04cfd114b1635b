# Libraries that are preloaded into llama.cpp. They need neither Python nor ggml's headers.
find_package(Threads REQUIRED)

function(add_preload_library name)
  add_library(${name} MODULE host.c listeners.c llama.c ${ARGN})
  set_target_properties(${name} PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE _GNU_SOURCE)
  # With -fexceptions, llama.cpp's exceptions run our cleanups as they pass through a hook.
  target_compile_options(${name} PRIVATE -O2 -fexceptions -Wall -Wextra -Wshadow
    -Wstrict-prototypes $<$<BOOL:${OPSCOPE_WERROR}>:-Werror>)
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} DESTINATION opscope/kernels)
endfunction()

add_preload_library(opscope_ggml
  backends.c booking.c callback.c graphs.c lanes.c plan.c round.c spool.c table.c)
add_preload_library(opscope_ggml_dump
  dump.c dump_caches.c dump_graph.c dump_values.c dump_weights.c)
