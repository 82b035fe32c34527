#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <thread>

#include "api/credentials.h"
#include "api/guest_address.h"
#include "api/replies.h"
#include "api/requests.h"
#include "api/routes.h"
#include "common/encoding.h"

namespace tercet::sandbox {
namespace {

using std::chrono::seconds;

HttpRequest request_for(const std::string& method, const std::string& path, const std::string& query = "",
                        const HttpHeaders& headers = {}) {
  return {.method = method, .path = path, .query = parse_query(query), .headers = headers};
}

// "STATUS message", or nothing if it succeeds.
std::string failure_of(const std::function<void()>& action) {
  try {
    action();
    return "";
  } catch (const std::exception& failure) {
    return std::to_string(as_http_error(failure).status()) + ' ' + failure.what();
  }
}

CreateRequest create_with(const std::string& fields) {
  return parse_create_request(R"({"templateID": "t", )" + fields + '}', {.pause_when_idle = seconds(9)});
}

TEST(Requests, NameTheFieldThatIsWrongOrUnsupported) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("timeout": -1)", "timeout must be"},
      {R"("timeout": 1.5)", "timeout must be"},
      {R"("timeout": 18446744073709551615)", "timeout must be"},
      {R"("timeout": "5")", "timeout must be"},
      {R"("timeout": 1e999)", "the text is not JSON"},
      {R"("templateID": "")", "templateID must be"},
      {R"("metadata": {"a": 1})", "metadata.a must be"},
      {R"("metadata": {"a": ")" + std::string(kMaxMetadataBytes, 'x') + "\"}", "metadata must be at most"},
      {R"("metadata": {"tercet.pause_when_idle": "soon"})", "metadata.tercet.pause_when_idle must be"},
      {R"("metadata": {"tercet.typo": "1"})", "the metadata key tercet.typo"},
      {R"("envVars": {"A=B": ""})", "envVars must be"},
      {R"("envVars": {"A": "\u0000"})", "envVars must be"},
      {R"("autoPause": true, "autoPauseMemory": false, "autoResume": {"enabled": true})", "autoPauseMemory must be"},
      {R"("network": {"maskRequestHost": "a\r\nb: c"})", "network.maskRequestHost must be"},
      {R"("network": {"allowOut": ["example.test"]})",
       R"(network.allowOut has "example.test", a domain, so denyOut must)"},
      {R"("network": {"denyOut": ["example.test"]})", R"(network.denyOut has "example.test", which is no address)"},
      {R"("network": {"denyOut": "0.0.0.0/0"})", "network.denyOut must be a list of strings"},
      {R"("network": {"rules": {"a": []}})", "network.rules is not supported"},
      {R"("network": {"egressProxy": {"address": "a"}})", "network.egressProxy is not supported"},
      {R"("network": {"httpsPorts": [443]})", "network.httpsPorts is not supported"},
      {R"("network": {"exposeLocalhostPorts": false})", "network.exposeLocalhostPorts is not supported"},
      {R"("metadata": {"tercet.drives": "/data"})", "metadata.tercet.drives must be JSON"},
      {R"("metadata": {"tercet.drives": "{}"})", "metadata.tercet.drives must be a list of at most 8"},
      {R"("metadata": {"tercet.drives": "[{}]"})", "metadata.tercet.drives[0].mountPath must be an absolute"},
      {R"("metadata": {"tercet.drives": "[]"}, "attachedDrives": [])", "attachedDrives must be left out"},
      {R"("attachedDrives": [{"driveID": "a"}])", "attachedDrives[0].source.image must be given"},
      {R"("attachedDrives": [{"driveID": "a", "diskSizeMB": 64, "readOnly": true}])", "attachedDrives[0].source.image"},
      {R"("attachedDrives": [{"driveID": "a", "diskSizeMB": 1}])", "attachedDrives[0].diskSizeMB must be"},
      {R"("attachedDrives": [{"driveID": "a", "readonly": false}])", "attachedDrives[0].readonly is not a known"},
      {R"("attachedDrives": [{"driveID": ".."}])", "attachedDrives[0].mountPath must be free of"},
      {R"("attachedDrives": [{"mountPath": "//./proc/1"}])", "attachedDrives[0].mountPath must be neither"},
      {R"("attachedDrives": [{"mountPath": "/."}])", "attachedDrives[0].mountPath must be neither"},
      {R"("attachedDrives": [{"driveID": "a", "diskSizeMB": 64}, {"mountPath": "/mnt/a/", "diskSizeMB": 64}])",
       "attachedDrives[1].mountPath must be different"},
      {R"("mcp": {})", "mcp is not supported"},
      {R"("volumeMounts": [{}])", "volumeMounts is not supported"},
      {R"("iam": {"tokens": {"a": {}}})", "iam.tokens is not supported"},
      {R"("pausedRetentionSeconds": 3600)", "pausedRetentionSeconds is not supported"},
      {R"("a": )" + std::string(100'000, '['), "the JSON is nested more than 32 deep"},
  };
  for (const auto& [fields, message] : cases) {
    const std::string failure = failure_of([&text = fields] { create_with(text); });
    EXPECT_TRUE(failure.starts_with("400 " + message)) << fields.substr(0, 80) << " gave " << failure;
  }
}

TEST(Requests, PassOverNewAndEmptyFields) {
  const CreateRequest request = create_with(
      R"("newer": {"a": [1]}, "mcp": null, "volumeMounts": [], "timeout": 60.0, "network": {"allowOut": [], "rules": {}},
         "metadata": {"tercet.snapshot_every": "30", "text": "\")" +
      std::string(99, '[') + "\"}");
  EXPECT_EQ(request.timeout, seconds(60));
  EXPECT_EQ(request.options.snapshot_every, seconds(30));
  EXPECT_EQ(request.options.pause_when_idle, seconds(9));
  EXPECT_EQ(request.options.outbound, OutboundRules());
  EXPECT_TRUE(request.options.secure);
}

TEST(Requests, ReadNoInternetAccessAsDenyingAllTraffic) {
  EXPECT_EQ(parse_network_request("{}"), OutboundRules());
  for (const char* off :
       {R"({"denyOut": ["0.0.0.0/0"], "allow_internet_access": true})",
        R"({"denyOut": ["0.0.0.0/0"], "allow_internet_access": false})", R"({"allow_internet_access": false})"})
    EXPECT_EQ(parse_network_request(off), OutboundRules::off()) << off;
  EXPECT_EQ(parse_network_request(R"({"allowOut": ["a.test"], "denyOut": ["::/0"], "allow_internet_access": false})"),
            (OutboundRules{{"a.test"}, {"::/0", kAllTraffic}}));
}

TEST(Requests, ReadDrivesWithAgentEnvsDefaults) {
  const CreateRequest request = create_with(R"("attachedDrives": [
      {"driveID": "a", "source": {"image": "i"}, "diskSizeMB": 2048},
      {"driveID": "b", "source": {"image": "i"}, "readOnly": false, "mountPath": "/running/", "subPath": "x/y"},
      {"mountPath": "/my data", "diskSizeMB": 64}])");
  EXPECT_EQ(request.drives, (DriveOrders{{"/mnt/a", "i"}, {"/running", "i", "/x/y", 1024}, {"/my data", "", "", 64}}));
}

TEST(Listing, PagesMissNothingWhileSandboxesGo) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  for (const std::string order : {"asc", "desc"}) {
    std::vector<SandboxInfo> sandboxes(50);
    for (std::size_t index = 0; index < sandboxes.size(); ++index)
      sandboxes[index] = {.id = std::to_string(index), .started_at = WallTime(seconds(random() % 10))};
    std::multiset<std::string> seen;
    const std::string query = "limit=7&order=" + order + "&nextToken=";
    std::string token;
    do {
      const Page page = page_of(sandboxes, request_for("GET", "/", query + token));
      EXPECT_TRUE(std::ranges::is_sorted(page.items, [&](const SandboxInfo& a, const SandboxInfo& b) {
        return order == "asc" ? a.started_at < b.started_at : a.started_at > b.started_at;
      }));
      for (const SandboxInfo& sandbox : page.items) seen.insert(sandbox.id);
      std::erase_if(sandboxes, [&](const SandboxInfo& sandbox) { return sandbox.id == page.items.back().id; });
      token = page.next_token;
    } while (!token.empty());
    EXPECT_EQ(seen.size(), 50);
    EXPECT_EQ(std::set(seen.begin(), seen.end()).size(), 50);
  }
}

TEST(Listing, PagesTheConsoleByTime) {
  const auto texts = [](const std::string& query) {
    std::string joined;
    for (const LogLine& line : select_log_lines("a\r\nb\n\nab\n", WallTime(seconds(1)), request_for("GET", "/", query)))
      joined += line.text + ';';
    return joined;
  };
  EXPECT_EQ(texts(""), "a;b;ab;");
  EXPECT_EQ(texts("start=1001&limit=1"), "b;");
  EXPECT_EQ(texts("cursor=1001&direction=backward"), "b;a;");
  EXPECT_EQ(texts("search=a"), "a;ab;");
}

TEST(Replies, MeasureCpuUseBetweenSamples) {
  const UsageHistory history{1, {{WallTime(seconds(1)), {100, 100}}, {WallTime(seconds(2)), {125, 200}}}};
  EXPECT_NE(usage_reply(history, 2, 2).find(R"("cpuUsedPct":25.0)"), std::string::npos);
  EXPECT_EQ(usage_reply(history, 3, 9), "[]");
}

TEST(Credentials, ReadAKeyAsEditorsSaveIt) {
  const std::string key = make_api_key();
  const std::string two_keys = key + '\n' + key;
  std::string utf16 = "\xFF\xFE";
  for (const char letter : key + "\r\n") utf16.append({letter, '\0'});
  for (const std::string& text : {key, "\xEF\xBB\xBF" + key + "\r\n", "\n\n  " + key + " \n\n", utf16})
    EXPECT_EQ(parse_api_key(text), key);
  for (const std::string& text : {std::string(), std::string("e2b_12"), two_keys, "KEY=" + key, key + 'G'})
    EXPECT_THROW(parse_api_key(text), Error) << text;
  EXPECT_FALSE(same_secret("", ""));
}

// The two signatures are the Python SDK's, for the token "tok".
TEST(Credentials, HoldASignatureToItsPathUserOperationAndTime) {
  const std::string read =
      "path=/a+b&username=user&signature=" + percent_encode("v1_cDBbVx4OFeTfc039TEq86uOXWNOUawaaYVIpCzB4iG8");
  const std::string write = "path=/a+b&signature=" + percent_encode("v1_eM33vuZ4Oa4TG7kqZ5FGr5ydE55bWNjtHxQJdf/YH2U");
  const auto outcome = [](const std::string& method, const std::string& path, const std::string& query, int now = 50) {
    return failure_of(
        [&] { check_envd_access(request_for(method, path, query), {.access_token = "tok"}, WallTime(seconds(now))); });
  };
  EXPECT_EQ(outcome("GET", "/files", read), "");
  EXPECT_EQ(outcome("POST", "/files", write + "&signature_expiration=100"), "");
  EXPECT_EQ(outcome("POST", "/files", write + "&signature_expiration=100", 101), "401 signature is already expired");
  EXPECT_EQ(outcome("POST", "/files", write + "&signature_expiration=200"), "401 invalid signature");
  EXPECT_EQ(outcome("POST", "/files", read), "401 invalid signature");
  EXPECT_EQ(outcome("GET", "/files", "username=root&" + read), "401 invalid signature");
  EXPECT_EQ(outcome("GET", "/files", "path=/other&" + read), "401 invalid signature");
  EXPECT_TRUE(outcome("GET", "/process.Process/Start", read).starts_with("401"));
}

TEST(GuestAddress, TellsASandboxFromTheServersOwnName) {
  const auto address = [](const HttpHeaders& headers) { return guest_address(request_for("GET", "/", "", headers)); };
  const std::string id = "abcdefghij0123456789";
  EXPECT_EQ(address({{"Host", "80-" + id + ".localhost:3000"}}), (GuestAddress{id, 80}));
  EXPECT_EQ(address({{"e2b-sandbox-id", id}}), (GuestAddress{id, kEnvdPort}));
  for (const char* host : {"127.0.0.1:3000", "10-0-0-7.example", "1-gpu.lab", "[::1]:80", "", "80"})
    EXPECT_EQ(address({{"Host", host}}), std::nullopt) << host;
  EXPECT_THROW(address({{"E2b-Sandbox-Id", id}, {"E2b-Sandbox-Port", "65536"}}), HttpError);
}

TEST(ReplyCache, RunsConcurrentRetriesOnce) {
  ReplyCache cache(1);
  std::atomic<int> attempts = 0;
  const auto attempt = [&attempts] { return Reply{201, std::to_string(++attempts)}; };
  EXPECT_THROW(cache.once("a", "body", []() -> Reply { throw HttpError(503, "busy"); }), HttpError);
  std::vector<std::jthread> retries(8);
  for (std::jthread& retry : retries)
    retry = std::jthread([&] { EXPECT_EQ(cache.once("a", "body", attempt).json, "1"); });
  retries.clear();
  EXPECT_THROW(cache.once("a", "another body", attempt), HttpError);
  EXPECT_EQ(cache.once("b", "body", attempt).json, "2");
  EXPECT_EQ(cache.once("a", "body", attempt).json, "3");
}

TEST(Routes, AreExactlyThoseOfTheOpenApiFile) {
  std::set<std::string> served;
  for (const Route& route : control_routes())
    served.insert(lower_case(route.method) + ' ' + std::string(route.pattern));
  std::set<std::string> described;
  std::string path;
  const std::string contract = read_file(TERCET_OPENAPI_FILE);
  for (const std::string_view line : split_text(contract, '\n')) {
    if (line.starts_with("  /")) path = line.substr(2, line.find(':') - 2);
    for (const std::string method : {"get", "post", "put", "patch", "delete"}) {
      if (line.starts_with("    " + method + ':')) described.insert(std::string(method).append(" ").append(path));
    }
  }
  EXPECT_EQ(served, described);
}

}  // namespace
}  // namespace tercet::sandbox
