find_package(CLI11 2.1 REQUIRED)

tercet_sandbox_part(cli
  SOURCES build.cpp client.cpp copy.cpp manage.cpp members.cpp output.cpp remote_process.cpp serve.cpp
  LIBRARIES tercet_sandbox_api tercet_sandbox_image tercet_sandbox_remote tercet_sandbox_tls)

add_executable(tercet-sandbox main.cpp)
target_link_libraries(tercet-sandbox PRIVATE tercet_sandbox_cli CLI11::CLI11 spdlog::spdlog)
tercet_enable_warnings(tercet-sandbox)
tercet_use_precompiled(tercet-sandbox)
install(TARGETS tercet-sandbox COMPONENT sandbox)
