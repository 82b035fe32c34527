#include <gtest/gtest.h>

#include <random>
#include <semaphore>

#include "common/encoding.h"
#include "tests/api_test_server.h"

namespace tercet::sandbox {
namespace {

using std::chrono::milliseconds;

void echo_body(HttpExchange& exchange) { exchange.respond(200, {}, exchange.read_whole_body(100)); }

std::string status_of(const std::string& answer) { return answer.substr(9, 3); }

TEST(Http, AnswersPipelinedRequestsInOrder) {
  const LocalHttpServer server(echo_body);
  EXPECT_EQ(server.answer_to("POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\none"
                             "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nt\r\n2;x=y\r\nwo\r\n0\r\n\r\n"
                             "GET / HTTP/1.1\r\nConnection: close\r\n\r\n"),
            "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\none"
            "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\ntwo"
            "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
}

TEST(Http, NeverTakesAnUnreadBodyForARequest) {
  const LocalHttpServer server([](HttpExchange& exchange) { exchange.respond(200, {}, exchange.request().path); });
  const std::string inner = "GET /inner HTTP/1.1\r\n\r\n";
  const std::string answer =
      server.answer_to("POST /outer HTTP/1.1\r\nContent-Length: " + std::to_string(inner.size()) + "\r\n\r\n" + inner +
                       "GET /next HTTP/1.1\r\n\r\n");
  EXPECT_EQ(answer.find("/inner"), std::string::npos);
  EXPECT_TRUE(answer.ends_with("/next"));
}

TEST(Http, RefusesMalformedRequestsWithJson) {
  const LocalHttpServer server(echo_body);
  std::string many_headers = "GET / HTTP/1.1\r\n";
  while (many_headers.size() < 2 * kMaxHeadBytes) many_headers += "A: b\r\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"nonsense\r\n\r\n", "400"},
      {"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "400"},
      {"GET / HTTP/1.1\r\nHalf", "400"},
      {"OPTIONS * HTTP/1.1\r\n\r\n", "400"},
      {"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "400"},
      {"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", "400"},
      {"POST / HTTP/1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", "400"},
      {"POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n", "400"},
      {"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", "400"},
      {"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nshort", "400"},
      {"POST / HTTP/1.1\r\nContent-Length: 101\r\n\r\n", "413"},
      {"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n65\r\n" + std::string(101, 'a') + "\r\n0\r\n\r\n", "413"},
      {"GET /" + std::string(kMaxHeadBytes, 'a') + " HTTP/1.1\r\n\r\n", "431"},
      {many_headers + "\r\n", "431"},
  };
  for (const auto& [request, status] : cases) {
    const std::string answer = server.answer_to(request);
    EXPECT_EQ(status_of(answer), status) << request.substr(0, 90);
    EXPECT_NE(answer.find("{\"code\":" + status + ",\"message\":"), std::string::npos) << answer;
  }
}

TEST(Http, SaysContinueOnlyIfTheBodyIsWanted) {
  const std::string head = "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
  const LocalHttpServer reading(echo_body);
  const Fd client = reading.send(head);
  EXPECT_EQ(receive_until(client.get(), "\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  send_all(client.get(), "hi", patient_deadline());
  EXPECT_EQ(status_of(receive_until(client.get(), "\r\n\r\nhi")), "200");

  const LocalHttpServer refusing([](HttpExchange& /*exchange*/) { throw HttpError(401, "no"); });
  EXPECT_EQ(status_of(receive_to_end(refusing.send(head).get())), "401");
}

TEST(Http, FramesAStreamForEachKindOfClient) {
  const LocalHttpServer server([](HttpExchange& exchange) {
    exchange.begin_response(200, {{"Note", "a\r\nForged: 1"}});
    exchange.write_body("abc");
    exchange.write_body("");
    if (exchange.request().path == "/fail") throw Error(Fault::internal, "halfway");
    exchange.end_response();
  });
  const std::string head = "HTTP/1.1 200 OK\r\nNote: a  Forged: 1\r\n";
  const std::string chunks = head + "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n";
  EXPECT_EQ(server.answer_to("GET / HTTP/1.1\r\n\r\n"), chunks + "0\r\n\r\n");
  EXPECT_EQ(receive_to_end(server.send("GET /fail HTTP/1.1\r\n\r\n").get()), chunks);
  EXPECT_EQ(server.answer_to("GET / HTTP/1.0\r\n\r\n"), head + "Connection: close\r\n\r\nabc");
  EXPECT_EQ(server.answer_to("HEAD / HTTP/1.1\r\n\r\n"), head + "\r\n");
}

TEST(Http, DropsSlowClients) {
  // All that they will send is there before the server's clock starts.
  LocalHttpServer server;
  const Fd silent = server.send("");
  const Fd half_head = server.send("GET / HT");
  const Fd half_body = server.send("PUT / HTTP/1.1\r\nContent-Length: 2\r\n\r\na");
  const Fd idle = server.send("GET / HTTP/1.1\r\n\r\n");
  const milliseconds brief(30);
  server.start(echo_body, {.head = brief, .idle = brief, .body_stall = brief});
  EXPECT_EQ(receive_to_end(silent.get()), "");
  EXPECT_EQ(status_of(receive_to_end(half_head.get())), "408");
  EXPECT_EQ(status_of(receive_to_end(half_body.get())), "408");
  EXPECT_EQ(status_of(receive_to_end(idle.get())), "200");
}

TEST(Http, TurnsAwayClientsPastItsLimit) {
  const LocalHttpServer server(echo_body, {.connections = 1});
  const Fd first = server.send("GET / HTTP/1.1\r\n\r\n");
  EXPECT_EQ(status_of(receive_until(first.get(), "\r\n\r\n")), "200");
  EXPECT_EQ(status_of(receive_to_end(server.send("").get())), "503");
}

TEST(Http, TellsAHandlerOfAHangUpAndOfAStop) {
  std::counting_semaphore<> noticed(0);
  LocalHttpServer server([&noticed](HttpExchange& exchange) {
    exchange.begin_response(200, {});
    while (!exchange.client_gone()) std::this_thread::sleep_for(milliseconds(1));
    noticed.release();
  });
  Fd leaving = server.send("GET / HTTP/1.1\r\n\r\n");
  const Fd staying = server.send("GET / HTTP/1.1\r\n\r\n");
  receive_until(leaving.get(), "\r\n\r\n");
  receive_until(staying.get(), "\r\n\r\n");
  EXPECT_FALSE(noticed.try_acquire());
  leaving.reset();
  noticed.acquire();
  server.stop();
  EXPECT_TRUE(noticed.try_acquire());
}

TEST(Http, NamesABadListeningAddress) {
  for (const char* address : {"", "3000", ":3000", "127.0.0.1", "127.0.0.1:", "127.0.0.1:65536", "127.0.0.1:http"})
    EXPECT_THROW(listen_on(address), Error) << address;
}

// Reads one request that arrives, and is taken, in pieces of random sizes.
std::string read_in_pieces(std::string_view wire, std::mt19937& random) {
  HttpReader reader([&](std::span<char> into) {
    const std::size_t count = wire.copy(into.data(), std::min<std::size_t>(into.size(), 1 + random() % 40));
    wire.remove_prefix(count);
    return count;
  });
  const HttpHead head = reader.read_request();
  std::string body = head.headers.get("name");
  std::array<char, 30> block{};
  while (const std::size_t count = reader.read_body(std::span(block).first(1 + random() % block.size())))
    body.append(block.data(), count);
  return body;
}

TEST(HttpReader, GivesTheSameBodyHoweverItIsCutAndSurvivesDamage) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string wire = format_request_head("PUT", "/a?b", {{"Name", "v"}, {"Transfer-Encoding", "chunked"}});
    std::string body = "v";
    for (std::size_t chunks = random() % 5; chunks > 0; --chunks) {
      const std::string chunk(1 + random() % 70, "\r\n0a"[random() % 4]);
      body += chunk;
      wire += format_chunk(chunk);
    }
    wire += round % 2 == 0 ? format_chunk({}) : "0\r\nName: trailer\r\n\r\n";
    ASSERT_EQ(read_in_pieces(wire, random), body);

    wire[random() % wire.size()] = static_cast<char>(random());
    try {
      read_in_pieces(wire, random);
    } catch (const HttpError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

TEST(Encoding, RoundTripsAnyBytes) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (std::size_t size = 0; size < 200; ++size) {
    std::string bytes(size, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    EXPECT_EQ(base64_decode(base64_encode(bytes)), bytes);
    EXPECT_EQ(parse_query("a=" + percent_encode(bytes)).at(0).second, bytes);
  }
  EXPECT_EQ(base64_decode("-_8"), "\xfb\xff");
  for (const char* text : {"a", "ab=c", "a b!", "ab===", " abc"}) EXPECT_THROW(base64_decode(text), Error) << text;
  EXPECT_EQ(percent_decode("100%, %4, %41%"), "100%, %4, A%");
}

TEST(Encoding, ReadsAndWritesTimes) {
  const auto time = std::chrono::system_clock::from_time_t(1'700'000'000) + std::chrono::microseconds(1200);
  EXPECT_EQ(rfc3339(time), "2023-11-14T22:13:20.001200Z");
  EXPECT_EQ(parse_rfc3339("2023-11-14T22:13:20.0012Z"), time);
  EXPECT_EQ(parse_rfc3339("2023-11-15T03:43:20.001200000000+05:30"), time);
  EXPECT_GT(parse_rfc3339("9999-01-01T00:00:00Z"), time);
  for (const char* text : {"", "today", "2023-11-14T22:13:20", "2023-11-14T22:13:20Zx"})
    EXPECT_EQ(parse_rfc3339(text), std::nullopt) << text;
}

}  // namespace
}  // namespace tercet::sandbox
