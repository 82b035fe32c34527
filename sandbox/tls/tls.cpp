#include "tls/tls.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <map>

#include "common/text.h"
#include "tls/identity.h"
#include "tls/session.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMaxPemBytes = std::size_t{1} << 20;

PemFile read_pem_file(const std::filesystem::path& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  ssize_t count = -1;
  while (file && text.size() <= kMaxPemBytes && (count = read(file.get(), block.data(), block.size())) > 0)
    text.append(block.data(), count);
  if (count == 0) return {path, std::move(text)};
  const std::string cause = count < 0 ? std::generic_category().message(errno) : "it is larger than 1 MiB";
  throw Error(Fault::invalid, "cannot use " + path.string() + " for TLS: " + cause);
}

// The server name by which a client asks for one key.
std::string pinned_server_name(const std::string& fingerprint) { return fingerprint.substr(0, 32) + ".key.invalid"; }

// The relays of outgoing connections. They must have ended when OpenSSL cleans up, at the program's exit.
class OutgoingRelays {
 public:
  OutgoingRelays() = default;
  ~OutgoingRelays() {
    std::unique_lock lock(mutex_);
    for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
    ended_.wait(lock, [this] { return sockets_.empty(); });
  }

  void start(std::unique_ptr<TlsSession> session, Fd tcp) {
    const std::scoped_lock lock(mutex_);
    std::thread([this, session = std::move(session), socket = tcp.get()]() mutable {
      session->relay(std::chrono::seconds(30));
      session.reset();
      OPENSSL_thread_stop();
      const std::scoped_lock leaving(mutex_);
      const Fd owner(socket);
      sockets_.erase(socket);
      ended_.notify_all();
    }).detach();
    sockets_.insert(tcp.release());
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::set<int> sockets_;
};

void require_tls_greeting(int client, Deadline deadline) {
  char first = 0;
  if (!wait_for(client, POLLIN, deadline) || recv(client, &first, 1, MSG_PEEK | MSG_DONTWAIT) != 1)
    throw Error(Fault::unavailable, "the client sent nothing");
  if (first != SSL3_RT_HANDSHAKE) throw HttpError(400, "this port speaks TLS: use https:// in place of http://");
}

}  // namespace

class TlsServer::Identities {
 public:
  Identities(const std::filesystem::path& certificates, const std::filesystem::path& key)
      : certificates_path_(certificates),
        key_path_(key),
        certificates_(read_pem_file(certificates)),
        key_(read_pem_file(key)),
        renewable_(std::filesystem::is_regular_file(certificates) && std::filesystem::is_regular_file(key)) {
    take_up(certificates_, key_);
  }

  // Reading two small files costs far less than a handshake.
  std::shared_ptr<const TlsIdentity> present() {
    std::unique_lock lock(mutex_, std::defer_lock);
    try {
      const PemFile certificates = renewable_ ? read_pem_file(certificates_path_) : certificates_;
      const PemFile key = renewable_ ? read_pem_file(key_path_) : key_;
      lock.lock();
      if (certificates == certificates_ && key == key_) return present_;
      take_up(certificates_ = certificates, key_ = key);
      complaint_.clear();
      spdlog::info("serving the new certificate in {}", certificates_.name);
    } catch (const Error& error) {
      if (!lock) lock.lock();
      if (std::exchange(complaint_, error.what()) != error.what())
        spdlog::warn("{}; the earlier certificate is served meanwhile", error.what());
    }
    return present_;
  }

 private:
  void take_up(const PemFile& certificates, const PemFile& key) {
    present_ = std::make_shared<const TlsIdentity>(certificates, key);
    by_name_[pinned_server_name(present_->fingerprint())] = present_;
    SSL_CTX_set_tlsext_servername_callback(present_->context(), &Identities::choose_by_name);
    SSL_CTX_set_tlsext_servername_arg(present_->context(), this);
    if (!present_->is_current())
      spdlog::warn("the certificate in {} has expired or is not yet valid, so clients will refuse it",
                   certificates.name);
  }

  static int choose_by_name(SSL* session, int* /*alert*/, void* context) {
    auto& self = *static_cast<Identities*>(context);
    const char* name = SSL_get_servername(session, TLSEXT_NAMETYPE_host_name);
    const std::scoped_lock lock(self.mutex_);
    if (const auto found = self.by_name_.find(name != nullptr ? name : ""); found != self.by_name_.end())
      SSL_set_SSL_CTX(session, found->second->context());
    return SSL_TLSEXT_ERR_OK;
  }

  std::filesystem::path certificates_path_;
  std::filesystem::path key_path_;
  std::mutex mutex_;
  PemFile certificates_;  // as last read, good or bad
  PemFile key_;
  bool renewable_;  // a pipe can be read only once
  std::string complaint_;
  std::shared_ptr<const TlsIdentity> present_;
  std::map<std::string, std::shared_ptr<const TlsIdentity>> by_name_;
};

TlsServer::TlsServer(const std::filesystem::path& certificates, const std::filesystem::path& key)
    : identities_(std::make_unique<Identities>(certificates, key)) {}

TlsServer::~TlsServer() = default;

std::string TlsServer::fingerprint() { return identities_->present()->fingerprint(); }

std::string TlsServer::certified_host(const std::string& preferred) {
  return identities_->present()->certified_host(preferred);
}

HttpServer::Encryption TlsServer::encryption() {
  return [this](int client, const HttpLimits& limits, const HttpServer::Conversation& converse) {
    const Deadline deadline = Clock::now() + limits.head;
    require_tls_greeting(client, deadline);
    TlsSession session(identities_->present()->context(), client);
    SSL_set_accept_state(session.ssl());
    session.shake_hands(deadline);

    std::jthread relay;  // is joined once `clear` is closed
    const Fd clear = session.open();
    relay = std::jthread([&] { session.relay(limits.write_stall); });
    const HttpServer::Ending ending = converse(clear.get());
    if (ending == HttpServer::Ending::reset) session.break_off();
    return ending;
  };
}

Fd connect_tls(Fd tcp, const std::string& fingerprint, Deadline deadline) {
  static const OpenSsl<SSL_CTX> context = make_tls_context(TLS_client_method());
  static OutgoingRelays relays;
  auto session = std::make_unique<TlsSession>(context.get(), tcp.get());
  SSL_set_min_proto_version(session->ssl(), TLS1_3_VERSION);  // in 1.2 one direction cannot end alone
  std::string name = pinned_server_name(fingerprint);
  SSL_ctrl(session->ssl(), SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, name.data());
  SSL_set_connect_state(session->ssl());
  session->shake_hands(deadline);

  // The handshake has proved that the server holds this certificate's key.
  const X509* certificate = SSL_get0_peer_certificate(session->ssl());
  const std::string shown = certificate != nullptr ? key_fingerprint(certificate) : "";
  if (!same_secret(shown, fingerprint))
    throw Error(Fault::unavailable, "the server's TLS key has the fingerprint " + shown + ", not " + fingerprint);
  Fd clear = session->open();
  relays.start(std::move(session), std::move(tcp));
  return clear;
}

}  // namespace tercet::sandbox
