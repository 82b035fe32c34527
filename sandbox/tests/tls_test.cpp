#include "tls/tls.h"

#include <gtest/gtest.h>
#include <openssl/pem.h>

#include <future>
#include <random>
#include <semaphore>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "tests/api_test_server.h"
#include "tls/openssl.h"

namespace tercet::sandbox {
namespace {

// A new key and its self-signed certificate, in one file.
std::filesystem::path write_new_identity(const std::filesystem::path& file) {
  const OpenSsl<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"));
  const OpenSsl<X509> certificate(X509_new());
  X509_gmtime_adj(X509_getm_notBefore(certificate.get()), -3600);
  X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600);
  X509_set_pubkey(certificate.get(), key.get());
  X509_sign(certificate.get(), key.get(), EVP_sha256());
  const OpenSsl<BIO> writer(BIO_new_file(file.c_str(), "w"));
  PEM_write_bio_X509(writer.get(), certificate.get());
  PEM_write_bio_PrivateKey(writer.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  return file;
}

struct Tls : testing::Test {
  void serve(HttpServer::Handler handler, HttpLimits limits = {}) {
    server.start(std::move(handler), limits, tls.encryption());
  }
  Fd connect_pinned(const std::string& fingerprint) const {
    return connect_tls(server.send(""), fingerprint, patient_deadline());
  }
  Fd request(std::string_view bytes) {
    Fd client = connect_pinned(tls.fingerprint());
    send_all(client.get(), bytes, patient_deadline());
    return client;
  }

  ScratchFolder folder{std::filesystem::temp_directory_path()};
  std::filesystem::path file = write_new_identity(folder.path / "identity.pem");
  TlsServer tls{file, file};
  LocalHttpServer server;
};

void say_if_encrypted(HttpExchange& exchange) {
  exchange.respond(200, {}, exchange.request().encrypted ? "yes" : "no");
}

TEST_F(Tls, AnswersAClientThatHasEndedItsDirection) {
  serve(say_if_encrypted);
  const Fd client = request("GET / HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\n\r\n");
  shutdown(client.get(), SHUT_WR);
  const std::string answer = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nyes";
  EXPECT_EQ(receive_to_end(client.get()), answer + answer);
}

TEST_F(Tls, CarriesEveryByteBothWaysAtOnce) {
  serve([](HttpExchange& exchange) {
    const int socket = exchange.switch_protocols({}).socket;
    std::array<char, 3000> block{};
    while (const std::size_t count = receive_some(socket, block, patient_deadline()))
      send_all(socket, {block.data(), count}, patient_deadline());
  });
  const Fd client = request("GET / HTTP/1.1\r\n\r\n");
  receive_until(client.get(), "\r\n\r\n");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::string sent(std::size_t{4} << 20, '\0');
  for (char& byte : sent) byte = static_cast<char>(random());
  const std::jthread writer([&] {
    for (std::size_t at = 0, count = 0; at < sent.size(); at += count)
      send_all(client.get(), std::string_view(sent).substr(at, count = random() % 70'000), patient_deadline());
    shutdown(client.get(), SHUT_WR);
  });
  EXPECT_TRUE(receive_to_end(client.get()) == sent);
}

TEST_F(Tls, RefusesAServerWithAnotherKey) {
  serve(say_if_encrypted);
  for (const std::string& pin : {std::string(64, '0'), std::string(), tls.fingerprint().substr(0, 32)})
    expect_fault(Fault::unavailable, "has the fingerprint " + tls.fingerprint(), [&] { connect_pinned(pin); });
}

TEST_F(Tls, NeverFallsBackToClearText) {
  server.start(say_if_encrypted, {.head = std::chrono::milliseconds(50)});
  expect_fault(Fault::unavailable, "TLS failed", [&] { connect_pinned(tls.fingerprint()); });
}

TEST_F(Tls, GivesUpOnASilentServer) {
  expect_fault(Fault::unavailable, "in time", [&] { connect_tls(server.send(""), tls.fingerprint(), Clock::now()); });
}

TEST_F(Tls, KeepsEveryPinThroughRenewalsGoodAndBad) {
  serve(say_if_encrypted);
  const std::string first = tls.fingerprint();
  replace_file(file, "half written");
  EXPECT_EQ(tls.fingerprint(), first);
  write_new_identity(file);
  const std::string second = tls.fingerprint();
  EXPECT_NE(second, first);
  EXPECT_TRUE(connect_pinned(first));
  EXPECT_TRUE(connect_pinned(second));
}

TEST_F(Tls, TellsAClearTextClientWhatToDo) {
  serve(say_if_encrypted);
  const std::string answer = server.answer_to("GET / HTTP/1.1\r\n\r\n");
  EXPECT_TRUE(answer.starts_with("HTTP/1.1 400"));
  EXPECT_NE(answer.find("use https://"), std::string::npos);
}

TEST_F(Tls, DropsAHandshakeThatStalls) {
  serve(say_if_encrypted, {.head = std::chrono::milliseconds(50)});
  EXPECT_EQ(receive_to_end(server.send("").get()), "");
  EXPECT_EQ(receive_to_end(server.send("\x16\x03\x01").get()), "");
}

TEST_F(Tls, LeavesABrokenAnswerWithoutItsEnd) {
  serve([](HttpExchange& exchange) {
    exchange.begin_response(200, {});
    exchange.write_body("part");
  });
  EXPECT_TRUE(receive_to_end(request("GET / HTTP/1.1\r\n\r\n").get()).ends_with("4\r\npart\r\n"));
}

TEST_F(Tls, TellsAHandlerThatItsClientHasGone) {
  std::promise<void> noticed;
  serve([&](HttpExchange& exchange) {
    while (!exchange.client_gone()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    noticed.set_value();
  });
  request("GET / HTTP/1.1\r\n\r\n");
  EXPECT_EQ(noticed.get_future().wait_until(patient_deadline()), std::future_status::ready);
  server.stop();
}

TEST_F(Tls, StopsThoughNobodyReads) {
  std::binary_semaphore begun(0);
  serve([&](HttpExchange& exchange) {
    exchange.begin_response(200, {});
    begun.release();
    for (;;) exchange.write_body(std::string(65536, 'x'));
  });
  const Fd client = request("GET / HTTP/1.1\r\n\r\n");
  const Fd shaking = server.send("\x16");
  begun.acquire();
  server.stop();
  EXPECT_FALSE(receive_to_end(client.get()).ends_with("0\r\n\r\n"));
}

}  // namespace
}  // namespace tercet::sandbox
