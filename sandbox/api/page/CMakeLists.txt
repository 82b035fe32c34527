set(files index.html icon.svg style.css detail.js dom.js latency.js lineage.js main.js members.js rows.js
          sandboxes.js server.js transcript.js tree.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
set(entries "")
foreach(name IN LISTS files)
  file(READ ${name} text)
  string(APPEND entries "    {\"${name}\", R\"page(${text})page\"},\n")
endforeach()
configure_file(files.cpp.in files.cc @ONLY)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/files.cc")
set_source_files_properties("${embedded}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)

tercet_sandbox_part(page SOURCES page.cpp "${embedded}" LIBRARIES tercet_common_http)
