tercet_agent_part(store
  SOURCES chain.cpp sqlite.cpp store.cpp store_mail.cpp store_runs.cpp
  LIBRARIES tercet_common SQLite::SQLite3)
