#include "model/model_client.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <nlohmann/json.hpp>

#include "common/http_server.h"
#include "common/json.h"
#include "common/tests/expect_fault.h"
#include "link/http_client.h"

namespace tercet::agent {
namespace {

constexpr const char* kWholeReply = R"({"choices":[{"message":{"content":"whole"},"finish_reason":"stop"}]})";

std::string text_event(const std::string& text) {
  return R"(data: {"choices":[{"delta":{"content":")" + text + "\"}}]}\n\n";
}

void begin_stream(HttpExchange& exchange) { exchange.begin_response(200, {{"Content-Type", "text/event-stream"}}); }

class ModelClientTest : public testing::Test {
 protected:
  void serve(const HttpServer::Handler& handler) {
    server_.reset();
    Listener listener = listen_on("127.0.0.1:0");
    config_.url = "http://127.0.0.1:" + std::to_string(listener.port);
    server_.emplace(std::move(listener.socket), handler);
  }
  void serve_stream(const std::string& body, bool ended = true) {
    serve([=](HttpExchange& exchange) {
      exchange.read_whole_body(1 << 20);
      begin_stream(exchange);
      exchange.write_body(body);
      if (ended) exchange.end_response();
    });
  }
  void serve_nothing() {
    serve([](HttpExchange&) {});
    server_.reset();
  }
  ModelReply complete() { return ModelClient(config_, http_).complete(request_); }

  ModelConfig config_{.name = "small"};
  ModelRequest request_{.messages = {{Role::user, "hello"}}, .key = "run:1"};
  HttpClient http_{{}, "the model"};
  std::optional<HttpServer> server_;
};

TEST_F(ModelClientTest, PassesTextOnBeforeTheReplyEnds) {
  std::promise<void> heard;
  serve([&](HttpExchange& exchange) {
    begin_stream(exchange);
    exchange.write_body(": waiting\n\n" + text_event("one "));
    if (heard.get_future().wait_for(std::chrono::seconds(30)) != std::future_status::ready) return;
    exchange.write_body(text_event("two") + R"(data: {"choices":[],"usage":{"completion_tokens":2}})" +
                        "\n\ndata: [DONE]\n\n");
    exchange.end_response();
  });
  const ModelReply reply = ModelClient(config_, http_).complete(request_, [&](std::string_view piece) {
    if (piece == "one ") heard.set_value();
  });
  EXPECT_EQ(reply.content, "one two");
  EXPECT_EQ(reply.reply_tokens, 2);
}

TEST_F(ModelClientTest, NeverTakesPartOfAReplyForTheWhole) {
  serve_stream(text_event("half"), false);
  expect_fault(Fault::unavailable, "the model", [&] { complete(); });
  serve_stream(text_event("half"));
  expect_fault(Fault::unavailable, "broke off its reply", [&] { complete(); });
  serve_stream(text_event("half") + "data: {\"error\":{\"message\":\"out of memory\"}}\n\ndata: [DONE]\n\n");
  expect_fault(Fault::unavailable, "failed while answering: out of memory", [&] { complete(); });
  serve_stream(text_event("all") + R"(data: {"choices":[{"delta":{},"finish_reason":"stop"}]})" + "\n\n");
  EXPECT_EQ(complete().content, "all");
}

TEST_F(ModelClientTest, SendsItsKeysAndAsksOnceForTheModelsName) {
  std::vector<std::string> seen;
  serve([&](HttpExchange& exchange) {
    const HttpRequest& sent = exchange.request();
    seen.push_back(sent.path + " " + sent.headers.get("Authorization") + " " + sent.headers.get("Idempotency-Key"));
    if (sent.method == "GET") {
      exchange.respond_json(200, R"({"data":[{"id":"listed"}]})");
      return;
    }
    EXPECT_EQ(parse_json(exchange.read_whole_body(1 << 20))["model"], "listed");
    exchange.respond_json(200, kWholeReply);
  });
  config_.name.clear();
  config_.api_key_env = "TERCET_TEST_MODEL_KEY";
  expect_fault(Fault::invalid, "TERCET_TEST_MODEL_KEY, which is not set", [&] { complete(); });
  setenv("TERCET_TEST_MODEL_KEY", "secret\r\n", 1);  // NOLINT(concurrency-mt-unsafe): the server is idle
  ModelClient client(config_, http_);
  EXPECT_EQ(client.complete(request_).content, "whole");
  EXPECT_EQ(client.complete(request_).content, "whole");
  server_.reset();
  const std::string chat = "/v1/chat/completions Bearer secret run:1";
  EXPECT_EQ(seen, (std::vector<std::string>{"/v1/models Bearer secret ", chat, chat}));
}

TEST_F(ModelClientTest, NamesTheServerAndItsComplaint) {
  serve([](HttpExchange& exchange) { exchange.respond_json(429, R"({"error":"later"})", {{"Retry-After", "3"}}); });
  try {
    complete();
    FAIL();
  } catch (const ModelError& error) {
    EXPECT_EQ(error.what(), "the model at " + config_.url + " answered 429: later");
    EXPECT_EQ(error.retry_after(), std::chrono::seconds(3));
  }
}

TEST_F(ModelClientTest, GivesUpOnASilentServerAndWhenCancelled) {
  serve([](HttpExchange& exchange) {
    exchange.read_whole_body(1 << 20);
    while (!exchange.client_gone()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  });
  expect_fault(Fault::unavailable, "the model",
               [&] { ModelClient(config_, http_).complete(request_, {}, [] { return true; }); });
  config_.timeout = std::chrono::milliseconds(100);
  expect_fault(Fault::unavailable, "the model", [&] { complete(); });
}

TEST_F(ModelClientTest, SaysWhyAServerDidNotStart) {
  serve_nothing();
  expect_fault(Fault::unavailable, "the model", [&] { complete(); });
  config_.command = {"no-such-llama-server"};
  expect_fault(Fault::invalid, "no-such-llama-server is not installed", [&] { complete(); });
  config_.command = {"sh", "-c", "seq 100000; echo no model in $PWD >&2; exit 3"};
  config_.folder = "/usr";
  expect_fault(Fault::invalid, "did not start: sh ended with status 3", [&] { complete(); });
  expect_fault(Fault::invalid, "100000\nno model in /usr", [&] { complete(); });
}

}  // namespace
}  // namespace tercet::agent
