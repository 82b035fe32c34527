find_package(CLI11 2.1 REQUIRED)

add_executable(tercet-agent bench_command.cpp deployment_commands.cpp inspection_commands.cpp main.cpp memory_commands.cpp
                            run_commands.cpp serve.cpp)
# CLI11 takes longer to compile than all that uses it.
set_target_properties(tercet-agent PROPERTIES UNITY_BUILD ON)
target_link_libraries(tercet-agent PRIVATE tercet_agent_deploy tercet_agent_loop CLI11::CLI11)
tercet_enable_warnings(tercet-agent)
tercet_use_precompiled(tercet-agent)
install(TARGETS tercet-agent COMPONENT agent)
