#include <gtest/gtest.h>
#include <poll.h>

#include "api/proxy.h"
#include "tests/api_test_server.h"

namespace tercet::sandbox {
namespace {

// Stands in for a connection to a guest's port, so that a test can play the guest's server byte by byte.
class SocketStream : public GuestStream {
 public:
  explicit SocketStream(int socket) : socket_(socket) {}

  std::optional<std::size_t> read(std::span<char> into, Deadline deadline) override {
    if (!wait_for(socket_, POLLIN, deadline)) return std::nullopt;
    return receive_some(socket_, into, deadline);
  }
  void write(std::string_view bytes, Deadline deadline) override { send_all(socket_, bytes, deadline); }
  std::size_t write_some(std::string_view bytes, Deadline deadline) override {
    write(bytes, deadline);
    return bytes.size();
  }
  void close_write() override { shutdown(socket_, SHUT_WR); }
  void abort() override { shutdown(socket_, SHUT_RDWR); }

 private:
  int socket_;
};

// One request on its way through the proxy.
struct Proxied {
  explicit Proxied(std::string_view request) {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), "make sockets");
    guest.reset(ends[0]);
    host.reset(ends[1]);
    client = server.send(request);
    head_in_guest = receive_until(guest.get(), "\r\n\r\n");
  }

  void guest_says(std::string_view bytes) const { send_all(guest.get(), bytes, patient_deadline()); }
  void client_says(std::string_view bytes) const { send_all(client.get(), bytes, patient_deadline()); }

  std::string answer_when_guest_says(std::string_view bytes) const {
    guest_says(bytes);
    shutdown(guest.get(), SHUT_WR);
    return receive_to_end(client.get());
  }

  Fd guest;
  Fd host;
  LocalHttpServer server{[this](HttpExchange& exchange) {
    SocketStream stream(host.get());
    proxy_exchange(exchange, stream, {"mask:80", {"the-key", "the-token"}});
    stream.abort();
  }};
  Fd client;
  std::string head_in_guest;
};

constexpr std::string_view kLastGet = "GET / HTTP/1.1\r\nConnection: close\r\n\r\n";

TEST(Proxy, KeepsTheServersCredentialsFromTheGuest) {
  const Proxied proxied(
      "GET /a?b=%20 HTTP/1.1\r\nHost: outer\r\nX-Access-Token: the-token\r\nAuthorization: Bearer the-key\r\n"
      "X-API-Key: e2b_00\r\nE2b-Traffic-Access-Token: t\r\nE2b-Sandbox-Id: i\r\nConnection: Hop\r\nHop: 1\r\n"
      "X-API-Key: the-guests-own\r\n\r\n");
  EXPECT_EQ(proxied.head_in_guest,
            "GET /a?b=%20 HTTP/1.1\r\nX-API-Key: the-guests-own\r\nX-Forwarded-Host: outer\r\nHost: mask:80\r\n"
            "Connection: close\r\n\r\n");
}

TEST(Proxy, StreamsBothWaysAtOnce) {
  const Proxied proxied("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nup\r\n");
  EXPECT_EQ(receive_until(proxied.guest.get(), "up\r\n"), "2\r\nup\r\n");
  proxied.guest_says("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 Fine\r\n\r\ndown");
  EXPECT_EQ(receive_until(proxied.client.get(), "down\r\n"),
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\ndown\r\n");
  proxied.client_says("0\r\n\r\n");
  EXPECT_EQ(receive_until(proxied.guest.get(), "\r\n\r\n"), "0\r\n\r\n");
  shutdown(proxied.guest.get(), SHUT_WR);
  EXPECT_EQ(receive_until(proxied.client.get(), "\r\n\r\n"), "0\r\n\r\n");
}

TEST(Proxy, AnswersAMalformedReplyWith502) {
  const std::string ok = "HTTP/1.1 200 OK\r\n";
  std::string interim;
  for (int count = 0; count < 20; ++count) interim += "HTTP/1.1 103 Hints\r\n\r\n";
  for (const std::string& reply :
       {std::string(), std::string("SSH-2.0\r\n\r\n"), std::string("HTTP/1.1 101 Unasked\r\nUpgrade: x\r\n\r\n"),
        std::string("HTTP/1.1 999 No\r\n\r\n"), std::string("HTTP/1.1 000 No\r\n\r\n"), interim + ok + "\r\n",
        ok + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", ok + "A: b\rForged: 1\r\n\r\n",
        ok + "A: " + std::string(kMaxHeadBytes, 'a') + "\r\n\r\n"})
    EXPECT_EQ(Proxied(kLastGet).answer_when_guest_says(reply).substr(0, 12), "HTTP/1.1 502") << reply.substr(0, 60);
}

TEST(Proxy, PassesOnOneAnswerAndNoMore) {
  const std::string extra = "HTTP/1.1 200 Forged\r\n\r\n";
  EXPECT_EQ(Proxied(kLastGet).answer_when_guest_says("HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na" + extra),
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nConnection: close\r\n\r\na");
  EXPECT_EQ(Proxied(kLastGet).answer_when_guest_says("HTTP/1.1 204 OK\r\nContent-Length: 5\r\n\r\n" + extra),
            "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
  EXPECT_EQ(Proxied("HEAD / HTTP/1.0\r\n\r\n").answer_when_guest_says("HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n"),
            "HTTP/1.1 200 OK\r\nContent-Length: 7\r\nConnection: close\r\n\r\n");
}

TEST(Proxy, ShowsEitherSideThatTheOtherBrokeOff) {
  const Proxied download("GET / HTTP/1.1\r\n\r\n");
  EXPECT_TRUE(download.answer_when_guest_says("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
                  .ends_with("1\r\na\r\n"));
  Proxied upload("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n");
  upload.client.reset();
  EXPECT_EQ(receive_to_end(upload.guest.get()), "1\r\na\r\n");
}

TEST(Proxy, AnswersWhileTheClientStillOwesItsBody) {
  const Proxied proxied("PUT / HTTP/1.1\r\nContent-Length: 999999\r\n\r\n");
  EXPECT_EQ(proxied.answer_when_guest_says("HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n").substr(9, 3), "403");
}

TEST(Proxy, RelaysAnUpgradedConnectionWithItsEarlyBytes) {
  const Proxied proxied("GET / HTTP/1.1\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\nearly");
  EXPECT_TRUE(proxied.head_in_guest.ends_with("Upgrade: websocket\r\nConnection: Upgrade\r\n\r\n"));
  proxied.guest_says("HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\nhello");
  EXPECT_EQ(receive_until(proxied.client.get(), "hello"),
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello");
  proxied.client_says(" and late");
  shutdown(proxied.client.get(), SHUT_WR);
  EXPECT_EQ(receive_to_end(proxied.guest.get()), "early and late");
  EXPECT_EQ(proxied.answer_when_guest_says("bye"), "bye");
}

}  // namespace
}  // namespace tercet::sandbox
