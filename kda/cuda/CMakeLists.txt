target_sources(tercet_kda PRIVATE backward.cpp call.cpp device.cpp forward.cpp limits.cpp schedule.cpp tensor_map.cpp
                                  transition.cpp)
target_include_directories(tercet_kda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# Kernels differ in the GPUs that they are compiled for, so each kind is a library of objects.
function(tercet_kda_kernels target)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PRIVATE .. ../include)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  tercet_enable_warnings(${target})
  target_sources(tercet_kda PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

function(tercet_kda_instances chip)
  string(TOLOWER ${chip} chip_file)
  foreach(element bfloat16 float16)
    foreach(key_size ${ARGN})
      set(instance "${CMAKE_CURRENT_BINARY_DIR}/${chip_file}_${element}_${key_size}.cu")
      configure_file(instance.cu.in "${instance}" @ONLY)
      list(APPEND instances "${instance}")
    endforeach()
  endforeach()
  tercet_kda_kernels(tercet_kda_${chip_file} ${instances})
endfunction()

tercet_kda_instances(Hopper 64 128)
target_include_directories(tercet_kda_hopper SYSTEM PRIVATE "${TERCET_CUTLASS_INCLUDE_DIR}")

tercet_kda_instances(Portable 64 128 256)
tercet_portable_cuda(tercet_kda_portable)

tercet_kda_kernels(tercet_kda_segments compose.cu plan.cu)
tercet_portable_cuda(tercet_kda_segments 90)
