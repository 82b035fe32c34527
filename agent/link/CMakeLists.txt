find_package(CURL 7.85 REQUIRED)

tercet_agent_part(http SOURCES boundary.cpp event_stream.cpp http_client.cpp LIBRARIES tercet_common_http CURL::libcurl)
target_compile_definitions(tercet_agent_http PUBLIC TERCET_VERSION="${PROJECT_VERSION}")

tercet_agent_part(link
  SOURCES link_state.cpp links.cpp outbox.cpp outbox_wire.cpp receiver.cpp
  LIBRARIES tercet_agent_http tercet_agent_store)

tercet_agent_test(link SOURCES link_http_test.cpp link_outbox_test.cpp link_state_test.cpp LIBRARIES tercet_agent_link)
