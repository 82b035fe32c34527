target_sources(tercet_kda PRIVATE calls.cpp cpu/jobs.cpp cpu/kernels.cpp)
# As in ../cpu: an element's rounding must not depend on which loop computes it.
set_source_files_properties(cpu/kernels.cpp TARGET_DIRECTORY tercet_kda
                            PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")

if(TERCET_HAS_CUDA)
  add_library(tercet_kda_layer OBJECT cuda/kernels.cu)
  target_include_directories(tercet_kda_layer PRIVATE .. ../include)
  tercet_enable_warnings(tercet_kda_layer)
  tercet_portable_cuda(tercet_kda_layer 90)
  target_sources(tercet_kda PRIVATE $<TARGET_OBJECTS:tercet_kda_layer>)
endif()
