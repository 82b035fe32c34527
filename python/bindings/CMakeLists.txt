tercet_find_python_package(tvm_ffi_package tvm_ffi)
if(NOT tvm_ffi_package)
  message(FATAL_ERROR "The Python binding needs apache-tvm-ffi to be installed for ${Python_EXECUTABLE}")
endif()

# tvm-ffi's few C functions stay unresolved here: importing tvm_ffi loads them, whichever its version.
add_library(tercet_kda_ffi MODULE kda.cpp)
set_target_properties(tercet_kda_ffi PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(tercet_kda_ffi SYSTEM PRIVATE "${tvm_ffi_package}/include")
target_link_libraries(tercet_kda_ffi PRIVATE Tercet::kda)
# Our copy of the CUDA runtime must not meet PyTorch's.
target_link_options(tercet_kda_ffi PRIVATE LINKER:--exclude-libs,ALL)
tercet_enable_warnings(tercet_kda_ffi)

install(TARGETS tercet_kda_ffi LIBRARY DESTINATION lib COMPONENT python)
