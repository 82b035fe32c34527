tercet_sandbox_part(os SOURCES fd.cpp sha256.cpp spawn.cpp text.cpp tool.cpp unix_socket.cpp LIBRARIES OpenSSL::Crypto Threads::Threads)
