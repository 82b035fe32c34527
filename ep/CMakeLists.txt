add_library(tercet_ep STATIC plan/geometry.cpp plan/plan.cpp cpu/barrier.cpp cpu/experts.cpp cpu/memory.cpp
                             cpu/planning.cpp cpu/rows.cpp cpu/sum.cpp)
add_library(Tercet::ep ALIAS tercet_ep)
set_target_properties(tercet_ep PROPERTIES EXPORT_NAME ep)
target_compile_features(tercet_ep PUBLIC cxx_std_20)
target_include_directories(
  tercet_ep
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_options(tercet_ep PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers>)
tercet_enable_warnings(tercet_ep)

if(TERCET_HAS_CUDA)
  add_subdirectory(cuda)
endif()
if(TERCET_BUILD_TESTS)
  add_subdirectory(tests)
endif()

install(TARGETS tercet_ep EXPORT TercetTargets)
install(DIRECTORY include/ TYPE INCLUDE)
