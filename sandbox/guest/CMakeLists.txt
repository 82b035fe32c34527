# The agent compiles what it shares with the host again: it is static, optimised in every build, and has no sanitizer.
add_executable(tercet_sandbox_agent
  accounts.cpp agent.cpp boot.cpp channel.cpp copying.cpp drives.cpp entries.cpp files.cpp host_port.cpp identity.cpp
  interface.cpp launch.cpp loop.cpp main.cpp module_index.cpp modules.cpp partitions.cpp process.cpp process_table.cpp
  provisioning.cpp refusal.cpp relay.cpp
  usage.cpp watcher.cpp ../../common/fd.cpp ../protocol/frame.cpp ../protocol/messages.cpp ../protocol/multiplexer.cpp
  ../protocol/session.cpp)
tercet_sandbox_foreign(tercet_sandbox_agent)
set_target_properties(tercet_sandbox_agent PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(tercet_sandbox_agent PRIVATE -O2 -g0 -fno-pie -ffunction-sections -fdata-sections)
target_link_options(tercet_sandbox_agent PRIVATE -static -no-pie -Wl,--gc-sections)
target_link_libraries(tercet_sandbox_agent PRIVATE Threads::Threads)

tercet_sandbox_part(guest)
tercet_sandbox_embed(tercet_sandbox_guest guest_agent_program tercet_sandbox_agent)

tercet_sandbox_test(guest
  SOURCES guest_tables_test.cpp ../guest/accounts.cpp ../guest/module_index.cpp
  LIBRARIES tercet_sandbox_protocol)
