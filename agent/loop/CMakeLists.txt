find_package(tomlplusplus 3.3 REQUIRED)
find_library(TERCET_RE2_LIBRARY re2 REQUIRED)

tercet_agent_part(config
  SOURCES config.cpp config_agents.cpp pattern.cpp toml_section.cpp wording.cpp
  LIBRARIES tercet_agent_http tercet_agent_memory tomlplusplus::tomlplusplus ${TERCET_RE2_LIBRARY})
target_compile_definitions(tercet_agent_config PUBLIC TOML_HEADER_ONLY=0 TOML_SHARED_LIB=1)

tercet_agent_part(loop
  SOURCES agent.cpp catalog.cpp constrained.cpp decider.cpp deployment.cpp events.cpp guidance.cpp history.cpp
          journal.cpp loop_detector.cpp memory_tools.cpp mending.cpp models.cpp run_state.cpp runner.cpp
          runner_dispatch.cpp runtime.cpp tokens.cpp working_memory.cpp
  LIBRARIES tercet_agent_config tercet_agent_model tercet_agent_tools)

# The public library, for find_package(TercetAgent). It exports tercet::agent::Agent and nothing else.
add_library(tercet_agent SHARED $<TARGET_OBJECTS:tercet_agent_loop>)
add_library(Tercet::agent ALIAS tercet_agent)
target_link_libraries(tercet_agent PRIVATE tercet_agent_loop)
target_link_options(tercet_agent PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_compile_features(tercet_agent INTERFACE cxx_std_20)
target_include_directories(tercet_agent INTERFACE "$<BUILD_INTERFACE:${TERCET_AGENT_ROOT}/include>")
set_target_properties(tercet_agent PROPERTIES EXPORT_NAME agent SOVERSION 1)
install(TARGETS tercet_agent EXPORT TercetAgent COMPONENT agent_library INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${TERCET_AGENT_ROOT}/include/" TYPE INCLUDE COMPONENT agent_library)
install(EXPORT TercetAgent FILE TercetAgentConfig.cmake NAMESPACE Tercet:: COMPONENT agent_library
        DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/TercetAgent")

tercet_agent_test(loop
  SOURCES loop_config_test.cpp loop_help_test.cpp loop_memory_test.cpp loop_run_test.cpp
  LIBRARIES tercet_agent_loop)
