#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace tercet::sandbox {

struct EtcdOptions {
  std::vector<std::string> endpoints;  // each may be a list with commas. None: the server is no member of a fleet
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
};

struct FleetOptions {
  EtcdOptions etcd;
  std::string s3;
  std::string name = "default";  // fleets that share an etcd differ in this
  std::string member_name;       // empty: the one that the state folder remembers, or a new one
  std::string advertise;         // the URL at which other members reach this one; empty: where it listens
  std::chrono::seconds lease{10};
  std::chrono::seconds collect_every{600};

  std::string listen_url;       // filled in by the server
  std::string tls_certificate;  // the file that the server presents, if any

  bool enabled() const { return !etcd.endpoints.empty() || !s3.empty(); }
};

}  // namespace tercet::sandbox
