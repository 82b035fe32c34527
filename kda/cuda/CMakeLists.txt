target_sources(tercet_kda PRIVATE api.cpp limits.cpp tensor_map.cpp)

foreach(element bfloat16 float16)
  foreach(key_size 64 128)
    set(instance "${CMAKE_CURRENT_BINARY_DIR}/kernels_${element}_${key_size}.cu")
    configure_file(instance.cu.in "${instance}" @ONLY)
    target_sources(tercet_kda PRIVATE "${instance}")
  endforeach()
endforeach()

target_include_directories(tercet_kda SYSTEM PRIVATE "${TERCET_CUTLASS_INCLUDE_DIR}"
                                                     ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(tercet_kda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
