tercet_agent_part(deploy
  SOURCES bundle.cpp bundle_tree.cpp gguf.cpp init.cpp model_hub.cpp program_kind.cpp shared_libraries.cpp
  LIBRARIES tercet_agent_config ${CMAKE_DL_LIBS})
