#include "api/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

namespace tercet::sandbox {
namespace {

void observe_seconds(prometheus::Family<prometheus::Histogram>& family, const std::string& operation, double seconds) {
  const prometheus::Histogram::BucketBoundaries bounds{0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08,
                                                       0.16,  0.32,   0.64,  2.5,  10,   60};
  family.Add({{"operation", operation}}, bounds).Observe(seconds);
}

}  // namespace

struct Metrics::Families {
  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& requests = prometheus::BuildCounter()
                                                          .Name("tercet_sandbox_requests_total")
                                                          .Help("Answered requests, by operation and HTTP status.")
                                                          .Register(registry);
  prometheus::Family<prometheus::Histogram>& operations = prometheus::BuildHistogram()
                                                              .Name("tercet_sandbox_operation_seconds")
                                                              .Help("Time taken by control requests that succeeded.")
                                                              .Register(registry);
  prometheus::Family<prometheus::Histogram>& stalls = prometheus::BuildHistogram()
                                                          .Name("tercet_sandbox_stall_seconds")
                                                          .Help("Time for which a snapshot or fork stopped its guest.")
                                                          .Register(registry);
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}

Metrics::~Metrics() = default;

void Metrics::count_request(const std::string& operation, int status) {
  families_->requests.Add({{"operation", operation}, {"status", std::to_string(status)}}).Increment();
}

void Metrics::time_operation(const std::string& operation, std::chrono::duration<double> time) {
  observe_seconds(families_->operations, operation, time.count());
  history_.add(operation, time, std::chrono::system_clock::now());
}

void Metrics::time_stall(const std::string& operation, std::chrono::duration<double> time) {
  observe_seconds(families_->stalls, operation, time.count());
  history_.add(operation + "_stall", time, std::chrono::system_clock::now());
}

std::string Metrics::render(const ManagerStatus& status, const Fleet* fleet) const {
  prometheus::Registry now;
  const auto gauge = [&now](const std::string& name, const char* help, std::uint64_t value,
                            const prometheus::Labels& labels = {}) {
    auto& family = prometheus::BuildGauge().Name("tercet_sandbox_" + name).Help(help).Register(now);
    family.Add(labels).Set(static_cast<double>(value));
  };
  gauge("info", "How guests run.", 1, {{"accelerator", status.accelerator}, {"network", status.network}});
  gauge("sandboxes", "Sandboxes, by state.", status.running, {{"state", "running"}});
  gauge("sandboxes", "Sandboxes, by state.", status.paused, {{"state", "paused"}});
  gauge("spare_machines", "VMM processes that were started ahead.", status.spare_machines);
  gauge("memory_budget_bytes", "Memory that running guests may take.", status.memory_bytes);
  gauge("memory_used_bytes", "Memory that running guests take, beside page cache.", status.used_memory_bytes);
  gauge("memory_free_bytes", "Memory that admission could still give.", status.free_memory_bytes);
  gauge("waiting", "Guests that wait for admission.", status.waiting);
  gauge("layers", "Stored snapshot layers.", status.layers);
  gauge("layer_bytes", "Size of the stored snapshot layers.", status.layer_bytes);
  const auto counter = [&now](const std::string& name, const char* help, std::uint64_t value,
                              const prometheus::Labels& labels = {}) {
    auto& family = prometheus::BuildCounter().Name("tercet_sandbox_" + name + "_total").Help(help).Register(now);
    family.Add(labels).Increment(static_cast<double>(value));
  };
  counter("crashes", "Guests or VMMs that ended unasked.", status.crashes);
  if (fleet != nullptr) {
    const auto traffic = [&](const std::string& peer, const auto& totals) {
      counter(peer + "_requests", "Requests sent.", totals.requests);
      counter(peer + "_bytes", "Bytes of bodies.", totals.bytes_sent, {{"direction", "sent"}});
      counter(peer + "_bytes", "Bytes of bodies.", totals.bytes_received, {{"direction", "received"}});
    };
    traffic("etcd", fleet->etcd_totals());
    traffic("s3", fleet->bucket_totals());
    counter("cache_blocks", "Blocks of layers that were used.", status.cache_hits, {{"result", "hit"}});
    counter("cache_blocks", "Blocks of layers that were used.", status.cache_misses, {{"result", "miss"}});
    counter("cache_evictions", "Layers, and pieces of layers in use, that left the cache.", status.cache_evictions);
    counter("cache_evicted_bytes", "Size of what left the cache.", status.cache_evicted_bytes);
    counter("etcd_writes", "Transactions that change keys.", fleet->etcd_totals().writes);
  }

  const prometheus::TextSerializer serializer;
  return serializer.Serialize(now.Collect()) + serializer.Serialize(families_->registry.Collect());
}

}  // namespace tercet::sandbox
