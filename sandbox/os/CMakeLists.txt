tercet_sandbox_part(os SOURCES fd.cpp spawn.cpp tool.cpp LIBRARIES Threads::Threads)
