tercet_sandbox_part(os SOURCES fd.cpp spawn.cpp tool.cpp unix_socket.cpp LIBRARIES Threads::Threads)
