find_package(CURL 7.85 REQUIRED)

tercet_sandbox_part(remote SOURCES http_client.cpp LIBRARIES tercet_common_http tercet_sandbox_os CURL::libcurl)
