# tercet_ep_cuda_part(TARGET ARCHITECTURES SOURCES...). Only the Python binding links these.
function(tercet_ep_cuda_part target architectures)
  add_library(${target} STATIC ${ARGN})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_compile_definitions(${target} PUBLIC TERCET_HAS_CUDA)
  target_include_directories(${target} PRIVATE ..)
  target_include_directories(${target} SYSTEM PRIVATE "${TERCET_CUTLASS_INCLUDE_DIR}")
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_link_libraries(${target} PUBLIC Tercet::ep CUDA::cudart_static)
  tercet_enable_warnings(${target})
endfunction()

# Planning and moving need nothing of Hopper. The driver compiles their PTX for other GPUs from Ampere on.
tercet_ep_cuda_part(tercet_ep_cuda "80-virtual;90-real" barrier.cu experts.cu inboxes.cu memory.cpp planning.cu
                    rows.cu)
tercet_ep_cuda_part(tercet_ep_cuda_layer 90a-real layer/activation.cu layer/grouped_product.cu)
