tercet_agent_part(store
  SOURCES chain.cpp sqlite.cpp store.cpp store_mail.cpp store_runs.cpp
  LIBRARIES tercet_common SQLite::SQLite3)

find_path(TERCET_HNSWLIB_INCLUDE hnswlib/hnswlib.h REQUIRED)
find_library(TERCET_UTF8PROC utf8proc REQUIRED)
find_library(TERCET_UCHARDET uchardet REQUIRED)

tercet_agent_part(memory
  SOURCES configured_memory.cpp decoding.cpp document_files.cpp document_log.cpp embedder.cpp embedding_work.cpp
          local_embedder.cpp long_term_memory.cpp onnx_runtime.cpp passage_index.cpp passage_search.cpp passages.cpp
          served_embedder.cpp vector_graph.cpp word_piece.cpp
  LIBRARIES tercet_agent_store tercet_agent_http ${TERCET_UTF8PROC} ${TERCET_UCHARDET} ${CMAKE_DL_LIBS})
target_include_directories(tercet_agent_memory SYSTEM PRIVATE "${TERCET_HNSWLIB_INCLUDE}")
# The search's inner loop needs the vectoriser, and hnswlib's header may be included only once in a program.
set_source_files_properties(vector_graph.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON
                                                        SKIP_PRECOMPILE_HEADERS ON)

tercet_agent_test(memory
  SOURCES memory_documents_test.cpp memory_long_term_test.cpp memory_store_test.cpp
  LIBRARIES tercet_agent_memory)
