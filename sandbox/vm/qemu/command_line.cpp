#include "vm/qemu/command_line.h"

#include <x86intrin.h>

#include <sstream>
#include <thread>

#include "net/network.h"
#include "vm/hypervisor.h"
#include "vm/qemu/preload.h"

namespace tercet::sandbox {
namespace {

// x86-64-v3, which recent distributions need, spelled out so that a newer QEMU gives the same CPU. Without arat an
// idle guest keeps a host core busy, and without xsaveopt QEMU 7.2 hangs a kernel that turns on xsave.
constexpr const char* kEmulatedCpu =
    "qemu64,+arat,+rdtscp,+ssse3,+sse4.1,+sse4.2,+popcnt,+movbe,+abm,+bmi1,+bmi2,+xsave,+avx,+avx2,+f16c,+fma,+aes,"
    "+xsaveopt,+pclmulqdq,+svm,+npt";
// Nested virtualisation would expose much more of the host's kernel to the guest.
constexpr const char* kHostCpu = "host,-vmx,-svm";

// An emulated guest reads the host's time-stamp counter, and its own calibration can hang on a busy host.
std::uint64_t time_stamp_khz() {
  struct Reading {
    Clock::time_point time;
    std::uint64_t ticks = 0;
  };
  const auto read_both = [] {
    for (;;) {
      const Clock::time_point before = Clock::now();
      const std::uint64_t ticks = __rdtsc();
      if (Clock::now() - before < std::chrono::microseconds(5)) return Reading{before, ticks};
    }
  };
  const Reading first = read_both();
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const Reading second = read_both();
  return (second.ticks - first.ticks) * 1'000'000 / std::chrono::nanoseconds(second.time - first.time).count();
}

std::string kernel_line(bool emulated, Start start) {
  std::string line = "console=ttyS0 panic=-1 reboot=t pci=off no_timer_check";
  line += std::string(" ") + kFrugalKernelOptions;
  if (start != Start::trial_boot) line += " quiet";
  if (emulated) {
    static const std::uint64_t kilohertz = time_stamp_khz();
    line += " tsc=reliable tsc_early_khz=" + std::to_string(kilohertz);
    // Nothing speculates. Translated code is found by its address, so a random one has each process translated anew.
    line += " mitigations=off norandmaps psi=0 hardened_usercopy=off audit=0";
  }
  return line;
}

}  // namespace

std::string cpu_description(const std::string& accelerator) {
  if (accelerator == "tcg") return kEmulatedCpu;
  std::istringstream lines(read_file("/proc/cpuinfo"));
  for (std::string line; std::getline(lines, line);)
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  return kHostCpu;
}

std::vector<std::string> qemu_arguments(const MachineKind& kind, const Shape& shape, Start start) {
  const bool emulated = kind.accelerator == "tcg";
  const std::string memory = std::to_string(shape.memory_mib) + "M";
  const auto fd = [](VmmDescriptor number) { return std::to_string(number); };
  std::vector<std::string> arguments{"-nodefaults", "-no-user-config"};
  const auto add = [&](const char* option, const std::string& value) {
    arguments.insert(arguments.end(), {option, value});
  };

  add("-machine", "microvm,memory-backend=ram,rtc=on,x-option-roms=off,suppress-vmdesc=on,usb=off");
  add("-bios", "qboot.rom");
  add("-accel", emulated ? "tcg,tb-size=64" : "kvm");
  add("-cpu", emulated ? kEmulatedCpu : kHostCpu);
  add("-smp", std::to_string(shape.cpus));
  add("-m", memory);
  add("-object", "memory-backend-ram,id=ram,merge=off,dump=off,reserve=off,size=" + memory);
  add("-display", "none");
  add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
  add("-action", "reboot=shutdown,shutdown=pause");  // so that the console can still be read after a panic
  add("-global", "virtio-mmio.force-legacy=false");
  add("-global", "migration.send-configuration=off");
  add("-global", "migration.announce-rounds=0");

  add("-chardev", "socket,id=qmp,server=on,wait=off,fd=" + fd(kQmpFd));
  add("-mon", "chardev=qmp,mode=control");
  add("-chardev", "ringbuf,id=console,size=32768");
  add("-serial", "chardev:console");

  // While no server runs, the guest's disk requests wait for the next one.
  add("-blockdev", "driver=nbd,node-name=disk,server.type=unix,server.path=disk,reconnect-delay=100000000");
  add("-device",
      "virtio-blk-device,drive=disk,logical_block_size=4096,physical_block_size=4096,discard=off,write-zeroes=off,"
      "werror=enospc,num-queues=1");
  add("-chardev", "socket,id=agent,server=on,wait=off,fd=" + fd(kAgentFd));
  add("-device", "virtio-serial-device,max_ports=2");
  add("-device", "virtserialport,chardev=agent,name=tercet");
  add("-netdev", kind.network == "user" ? std::string("user,id=net,ipv6=off,net=") + kGuestNetwork +
                                              ",host=" + kGatewayAddress + ",dns=" + kResolverAddress
                                        : "tap,id=net,fd=" + fd(kTapFd));
  add("-device", "virtio-net-device,netdev=net,mac=52:54:00:12:34:56");
  // Only to report free pages. It does not promise that they come back as zeros, since they may come back from a layer.
  add("-device", "virtio-balloon-device,free-page-reporting=on,page-poison=off");

  if (start == Start::restore) {
    add("-incoming", "defer");
  } else {
    add("-kernel", "/proc/self/fd/" + fd(kKernelFd));
    add("-initrd", "/proc/self/fd/" + fd(kInitramfsFd));
    add("-append", kernel_line(emulated, start));
  }
  return arguments;
}

}  // namespace tercet::sandbox
