add_library(tercet_kda STATIC problem.cpp)
add_library(Tercet::kda ALIAS tercet_kda)
set_target_properties(tercet_kda PROPERTIES EXPORT_NAME kda)
target_compile_features(tercet_kda PUBLIC cxx_std_20)
target_include_directories(
  tercet_kda
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(tercet_kda PRIVATE Threads::Threads)
tercet_enable_warnings(tercet_kda)

add_subdirectory(cpu)
if(TERCET_HAS_CUDA)
  target_compile_definitions(tercet_kda PUBLIC TERCET_HAS_CUDA)
  target_link_libraries(tercet_kda PUBLIC CUDA::cudart_static)
  add_subdirectory(cuda)
endif()
add_subdirectory(layer)
if(TERCET_BUILD_TESTS)
  add_subdirectory(tests)
endif()

install(TARGETS tercet_kda EXPORT TercetTargets)
install(DIRECTORY include/ TYPE INCLUDE)
