find_package(CURL 7.87 REQUIRED) # the first to sign a payload's hash that it is given
find_package(EXPAT REQUIRED)

tercet_sandbox_part(
  remote
  SOURCES bucket.cpp bucket_address.cpp etcd.cpp http_client.cpp xml.cpp
  LIBRARIES tercet_common_http tercet_sandbox_os CURL::libcurl EXPAT::EXPAT)
