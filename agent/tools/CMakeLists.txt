find_library(TERCET_RE2_LIBRARY re2 REQUIRED)

tercet_agent_part(tools
  SOURCES a2a_server.cpp a2a_source.cpp a2a_tasks.cpp a2a_wire.cpp command_stream.cpp json_fields.cpp mcp_http.cpp
          mcp_session.cpp mcp_source.cpp mcp_stdio.cpp mcp_wire.cpp peer_call.cpp sandbox_client.cpp sandbox_tools.cpp
          schema.cpp schema_scalars.cpp toolbox.cpp
  LIBRARIES tercet_agent_link ${TERCET_RE2_LIBRARY})

tercet_agent_test(tools SOURCES tools_mcp_test.cpp tools_schema_test.cpp LIBRARIES tercet_agent_tools)
