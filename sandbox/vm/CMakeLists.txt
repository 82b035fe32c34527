add_library(tercet_sandbox_qemu_preload MODULE qemu/preload.cpp)
tercet_sandbox_foreign(tercet_sandbox_qemu_preload)
# Loading the C++ runtime would cost every VMM memory and time.
target_compile_options(tercet_sandbox_qemu_preload PRIVATE -fno-exceptions)
target_link_options(tercet_sandbox_qemu_preload PRIVATE LINKER:--as-needed)

add_executable(tercet_sandbox_firecracker_keeper firecracker/keeper.cpp)
tercet_sandbox_foreign(tercet_sandbox_firecracker_keeper)
target_compile_options(tercet_sandbox_firecracker_keeper PRIVATE -fno-exceptions)
target_link_options(tercet_sandbox_firecracker_keeper PRIVATE LINKER:--as-needed)

tercet_sandbox_part(
  vm
  SOURCES choice.cpp machine_folder.cpp
          firecracker/firecracker.cpp firecracker/firecracker_api.cpp firecracker/firecracker_machine.cpp firecracker/jail.cpp
          firecracker/memory_files.cpp firecracker/mounts.cpp firecracker/served_file.cpp firecracker/vsock_dialer.cpp
          qemu/command_line.cpp qemu/guest_memory.cpp qemu/nbd_server.cpp qemu/qemu.cpp qemu/qemu_machine.cpp
          qemu/qmp.cpp
  LIBRARIES tercet_sandbox_image tercet_sandbox_remote tercet_sandbox_snapshot spdlog::spdlog)
tercet_sandbox_embed(tercet_sandbox_vm qemu_preload_library tercet_sandbox_qemu_preload)
tercet_sandbox_embed(tercet_sandbox_vm firecracker_keeper_program tercet_sandbox_firecracker_keeper)
