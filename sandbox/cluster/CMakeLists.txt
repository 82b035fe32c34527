tercet_sandbox_part(
  cluster
  SOURCES charter.cpp collector.cpp custody.cpp depot.cpp fleet.cpp fleet_catalog.cpp identity.cpp member.cpp
          membership.cpp sandbox_entry.cpp sentence.cpp source_table.cpp steward.cpp warmth.cpp watchdog.cpp
  LIBRARIES tercet_sandbox_manager tercet_sandbox_remote)
tercet_sandbox_test(cluster SOURCES cluster_test.cpp LIBRARIES tercet_sandbox_cluster)
