tercet_sandbox_part(os SOURCES tcp_socket.cpp unix_socket.cpp LIBRARIES tercet_common)
