tercet_sandbox_part(os SOURCES unix_socket.cpp LIBRARIES tercet_common)
