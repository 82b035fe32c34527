tercet_sandbox_part(protocol
  SOURCES frame.cpp guest_call.cpp guest_link.cpp messages.cpp multiplexer.cpp session.cpp
  LIBRARIES tercet_sandbox_os)

tercet_sandbox_test(protocol
  SOURCES protocol_fuzz.cpp protocol_link_test.cpp protocol_session_test.cpp
  LIBRARIES tercet_sandbox_protocol)
