add_library(tercet_sandbox_qemu_preload MODULE qemu/preload.cpp)
tercet_sandbox_foreign(tercet_sandbox_qemu_preload)
# Loading the C++ runtime would cost every VMM memory and time.
target_compile_options(tercet_sandbox_qemu_preload PRIVATE -fno-exceptions)
target_link_options(tercet_sandbox_qemu_preload PRIVATE LINKER:--as-needed)

tercet_sandbox_part(
  vm
  SOURCES qemu/command_line.cpp qemu/guest_memory.cpp qemu/machine_folder.cpp qemu/nbd_server.cpp qemu/qemu.cpp qemu/qemu_machine.cpp
          qemu/qmp.cpp
  LIBRARIES tercet_sandbox_snapshot spdlog::spdlog)
tercet_sandbox_embed(tercet_sandbox_vm qemu_preload_library tercet_sandbox_qemu_preload)
