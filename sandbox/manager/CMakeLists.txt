tercet_sandbox_part(
  manager
  SOURCES admission.cpp assembly.cpp booter.cpp builder.cpp caretaker.cpp copy_step.cpp database.cpp drives.cpp
          guest_disk.cpp host_memory.cpp local_catalog.cpp manager.cpp output_log.cpp pressure.cpp ready_checks.cpp
          records.cpp sandbox.cpp sandbox_chores.cpp sandbox_custody.cpp services.cpp spare_pool.cpp step_budget.cpp
          template_group.cpp templates.cpp uploads.cpp vmm_gauge.cpp workbench.cpp
  LIBRARIES tercet_sandbox_guest tercet_sandbox_image tercet_sandbox_net tercet_sandbox_protocol tercet_sandbox_vm
            ${SQLite3_LIBRARIES})
target_include_directories(tercet_sandbox_manager SYSTEM PRIVATE ${SQLite3_INCLUDE_DIRS})
tercet_sandbox_test(
  manager
  SOURCES manager_admission_test.cpp manager_build_cache_test.cpp manager_catalog_test.cpp manager_output_test.cpp
          snapshot_test.cpp vm_nbd_test.cpp vm_served_file_test.cpp
  LIBRARIES tercet_sandbox_manager)
