find_library(TERCET_MNL_LIBRARY mnl REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS SSL)

add_library(tercet_sandbox_guard MODULE guard.cpp)
tercet_sandbox_foreign(tercet_sandbox_guard)
target_compile_options(tercet_sandbox_guard PRIVATE -fno-exceptions -fno-rtti)
target_link_options(tercet_sandbox_guard PRIVATE -Wl,--as-needed -Wl,-Bsymbolic-functions
                    "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/guard.map")
target_link_libraries(tercet_sandbox_guard PRIVATE ${CMAKE_DL_LIBS})

tercet_sandbox_part(net
  SOURCES dns_message.cpp dns_relay.cpp host_firewall.cpp host_rules.cpp links.cpp name_gate.cpp namespace_network.cpp
          netfilter.cpp netlink.cpp network.cpp outbound_rules.cpp requested_name.cpp resolver.cpp rulesets.cpp
          slot_namespace.cpp socket_relay.cpp user_network.cpp
  LIBRARIES tercet_sandbox_os tercet_common_http OpenSSL::SSL resolv spdlog::spdlog ${TERCET_MNL_LIBRARY})
tercet_sandbox_embed(tercet_sandbox_net guard_library_bytes tercet_sandbox_guard)

tercet_sandbox_test(net
  SOURCES net_namespaces_test.cpp net_promises_test.cpp net_rules_test.cpp net_world.cpp
  LIBRARIES tercet_sandbox_net ${CMAKE_DL_LIBS})
