tercet_agent_part(model SOURCES chat_reply.cpp chat_request.cpp model_client.cpp model_process.cpp
                  LIBRARIES tercet_agent_http tercet_common_http)
tercet_agent_test(model SOURCES model_client_test.cpp model_wire_test.cpp LIBRARIES tercet_agent_model)
