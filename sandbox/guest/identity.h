#pragma once

#include <cstdint>
#include <string>

#include "common/fd.h"
#include "guest/interface.h"
#include "protocol/session.h"

namespace tercet::sandbox::agent {

void set_clock(std::int64_t time_ns);

// Makes a restored guest its own machine. This is on the path of every resume, where an emulator must first translate
// all code that runs. So whatever can be prepared is prepared at boot, and the files are in memory and stay open.
class IdentityKeeper {
 public:
  IdentityKeeper();

  void apply(const wire::Identity& identity);
  std::uint32_t address() const { return interface_.address(); }

 private:
  void reseed(const std::string& entropy);
  void rename(const wire::Identity& identity);

  Fd random_;
  Fd hostname_file_;
  Fd hosts_file_;
  Fd machine_id_file_;
  std::string hostname_;
  Interface interface_;
};

}  // namespace tercet::sandbox::agent
