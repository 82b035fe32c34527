#include <gtest/gtest.h>
#include <sys/socket.h>

#include <atomic>
#include <random>

#include "common/tests/expect_fault.h"
#include "link/http_client.h"
#include "tests/mock_server.h"

namespace tercet::agent {
namespace {

// The boundary's tests only compare text: nothing here is contacted.
TEST(Boundary, AdmitsWhatWasDeclaredAndLoopback) {
  const Boundary boundary({"Models.Plant.Example", " *.line.example:8443", "10.1.0.0/17", "fd00::/8", "192.0.2.7:81"});
  for (const char* url :
       {"http://localhost:1", "http://127.8.8.8", "http://[::1]:5/", "http://models.plant.example./v1",
        "HTTP://MODELS.plant.example", "https://a.b.line.example:8443", "http://10.1.127.255", "http://[fd12::1]",
        "http://192.0.2.7:81", "http://[::ffff:10.1.0.1]"})
    EXPECT_TRUE(boundary.admits(Url(url))) << url;
  for (const char* url : {"http://plant.example", "http://xmodels.plant.example", "http://models.plant.example.test",
                          "https://a.line.example", "https://line.example:8443", "https://aline.example:8443",
                          "http://10.1.128.0", "http://[fe00::1]", "http://192.0.2.7", "http://localhost.test",
                          "http://127.0.0.1.test", "http://localhost@other.test", "http://other.test#@localhost"})
    EXPECT_FALSE(boundary.admits(Url(url))) << url;
  EXPECT_TRUE(Boundary({"*"}).admits(Url("http://other.test")));
}

TEST(Boundary, RefusesByNameWithoutShowingAPassword) {
  expect_fault(Fault::invalid, "the model at https://other.test:443 is outside the boundary",
               [] { Boundary().require("the model", "https://me:secret@other.test/v1?key=secret"); });
  for (const char* url : {"localhost:8080", "file:///notes", "ftp://localhost", ""})
    expect_fault(Fault::invalid, "is not a usable URL", [&] { Boundary().require("the model", url); });
  for (const char* entry : {"", "http://a.test", "10.0.0.0/33", "10.0.0", "a.test:http", "a*.test", "a b", "a.test/8"})
    expect_fault(Fault::invalid, entry, [&] { Boundary({entry}).admits(Url("http://localhost")); });
}

TEST(EventStream, GivesTheSameEventsHoweverItIsSplit) {
  const std::string text =
      "\xEF\xBB\xBF"
      "data: a\r\ndata:b\r\n\r\n: comment\n\nevent: end\rid: 7\rdata\r\rdata:  c\n\ndata: cut short\n";
  const std::vector<ServerEvent> expected{{"message", "a\nb", ""}, {"end", "", "7"}, {"message", " c", "7"}};
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    EventStreamParser parser;
    std::vector<ServerEvent> events;
    for (std::size_t at = 0, size = 0; at < text.size(); at += size)
      std::ranges::move(parser.feed(text.substr(at, size = random() % 6)), std::back_inserter(events));
    ASSERT_EQ(events, expected) << seed;
  }
}

std::optional<bool> delivered(HttpClient& http, const HttpCall& call) {
  try {
    http.send(call);
    return std::nullopt;
  } catch (const NetworkError& error) {
    return error.maybe_delivered();
  }
}

TEST(HttpClient, KnowsWhetherARequestCanHaveArrived) {
  HttpClient http({}, "the peer");
  const Listener closed = listen_on("127.0.0.1:0");
  shutdown(closed.socket.get(), SHUT_RDWR);
  EXPECT_EQ(delivered(http, {.url = "http://127.0.0.1:" + std::to_string(closed.port)}), false);

  const Listener silent = listen_on("127.0.0.1:0");
  const std::string url = "http://127.0.0.1:" + std::to_string(silent.port);
  // On a busy machine, the time can run out before the request has left.
  for (std::chrono::milliseconds timeout(300); delivered(http, {.url = url, .timeout = timeout}) != true; timeout *= 4)
    ASSERT_LT(timeout, std::chrono::seconds(10));
  EXPECT_TRUE(delivered(http, {.url = url, .cancelled = [] { return true; }}).has_value());
}

TEST(HttpClient, NeverSendsACallTwiceWhenAKeptConnectionDies) {
  std::atomic<int> effects = 0;
  const MockServer peer([&](HttpExchange& exchange) {
    if (exchange.read_whole_body(100) == "act")
      ++effects;  // and hangs up
    else
      exchange.respond(200, {});
  });
  HttpClient http({}, "the peer");
  http.send({.url = peer.url, .repeatable = true});
  EXPECT_EQ(delivered(http, {.method = "POST", .url = peer.url, .body = "act"}), true);
  EXPECT_EQ(effects, 1);
}

TEST(HttpClient, FollowsRedirectsWithoutHandingOnItsKey) {
  const auto echo = [](HttpExchange& exchange) {
    exchange.respond(200, {}, exchange.read_whole_body(100) + exchange.request().headers.get("X-Key"));
  };
  const MockServer other(echo);
  const MockServer first([&](HttpExchange& exchange) {
    const std::string& path = exchange.request().path;
    const std::string near = path == "/loop" ? path : "echo";
    if (path == "/echo")
      echo(exchange);
    else
      exchange.respond(path == "/moved" ? 302 : 307, {{"Location", path == "/away" ? other.url : near}});
  });
  HttpClient http({}, "the peer");
  const auto post = [&](const char* path) {
    return http.send({.method = "POST", .url = first.url + path, .headers = {{"X-Key", "+key"}}, .body = "body"});
  };
  EXPECT_EQ(post("/near").body, "body+key");
  EXPECT_EQ(post("/away").body, "body");
  EXPECT_EQ(post("/moved").status, 302);
  expect_fault(Fault::invalid, "more than 5 times", [&] { post("/loop"); });
}

TEST(HttpClient, StreamsWithinLimits) {
  const MockServer peer([](HttpExchange& exchange) {
    exchange.begin_response(200, {{"Content-Type", "text/event-stream; charset=utf-8"}});
    for (;;) exchange.write_body("data: more\n\n");
  });
  HttpClient http({}, "the peer");
  int seen = 0;
  EXPECT_TRUE(http.events({.url = peer.url}, [&](const ServerEvent&) { return ++seen < 3; }).ok());
  EXPECT_EQ(seen, 3);
  EXPECT_THROW(http.send({.url = peer.url, .max_reply_bytes = 1000}), ReplyTooLarge);
  EXPECT_THROW(http.stream({.url = peer.url}, [](std::string_view) -> bool { throw std::range_error("mine"); }),
               std::range_error);
  expect_fault(Fault::invalid, "line break", [&] { http.send({.url = peer.url, .headers = {{"A", "b\r\nC: d"}}}); });
}

}  // namespace
}  // namespace tercet::agent
