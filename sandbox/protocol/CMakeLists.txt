tercet_sandbox_part(protocol
  SOURCES frame.cpp guest_call.cpp guest_link.cpp messages.cpp multiplexer.cpp session.cpp
  LIBRARIES tercet_sandbox_os)
