#include <map>
#include <set>

#include "common/tests/expect_fault.h"
#include "remote/transfers.h"
#include "remote/xml.h"
#include "tests/s3_support.h"

namespace tercet::sandbox {
namespace {

// Sets variables for as long as it lives.
// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs
class AwsVariables {
 public:
  explicit AwsVariables(const std::map<std::string, std::string>& values) {
    for (const auto& [name, value] : values) {
      before_[name] = environment_value(name.c_str());
      setenv(name.c_str(), value.c_str(), 1);
    }
  }
  AwsVariables(const AwsVariables&) = delete;
  AwsVariables& operator=(const AwsVariables&) = delete;
  ~AwsVariables() {
    for (const auto& [name, value] : before_) setenv(name.c_str(), value.c_str(), 1);
  }

 private:
  std::map<std::string, std::string> before_;
};
// NOLINTEND(concurrency-mt-unsafe)

std::string place_of_bucket(const std::string& url) {
  const BucketAddress address(url);
  return address.url + ' ' + address.prefix;
}

TEST(BucketAddresses, AreReadAsOtherToolsReadThem) {
  const AwsVariables clean({{"AWS_ENDPOINT_URL", ""}, {"AWS_ENDPOINT_URL_S3", ""}, {"AWS_REGION", "eu-west-1\r"}});
  EXPECT_EQ(place_of_bucket("http://store:8333/fleet"), "http://store:8333/fleet ");
  EXPECT_EQ(place_of_bucket(" HTTPS://store/fleet/a%20b//c/\n"), "https://store/fleet a b/c/");
  EXPECT_EQ(place_of_bucket("s3://fleet/one"), "https://fleet.s3.eu-west-1.amazonaws.com one/");
  EXPECT_EQ(place_of_bucket("s3://our.fleet"), "https://s3.eu-west-1.amazonaws.com/our.fleet ");
  const AwsVariables endpoint({{"AWS_ENDPOINT_URL", "http://store:9000/"}, {"AWS_REGION", ""}});
  EXPECT_EQ(place_of_bucket("s3://fleet/one"), "http://store:9000/fleet one/");
}

TEST(BucketAddresses, ThatAreWrongAreRefusedWithoutBeingQuoted) {
  for (const char* url : {"", "fleet", "s3://", "http://store", "http://store/", "ftp://store/fleet"})
    expect_fault(Fault::invalid, "must be http(s)://HOST/BUCKET", [&] { place_of_bucket(url); });
  expect_fault(Fault::invalid, "bucket's name", [] { place_of_bucket("http://store/../fleet"); });
  try {
    place_of_bucket("http://me:hunter2@store/fleet");
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_EQ(std::string(error.what()).find("hunter2"), std::string::npos);
  }
  const AwsVariables half({{"AWS_ACCESS_KEY_ID", "me"}, {"AWS_SECRET_ACCESS_KEY", ""}});
  expect_fault(Fault::invalid, "set both", [] { place_of_bucket("http://store/fleet"); });
}

TEST(S3Answers, AreReadWholeOrNotAtAll) {
  const std::string text = "  <?xml version=\"1.0\"?><R><A>x &amp; y</A><C><K>k</K><O><D>d</D></O></C><C><K/></C></R>";
  const XmlDocument whole = parse_xml(text);
  EXPECT_EQ(whole.field("A"), "x & y");
  ASSERT_EQ(whole.records.size(), 2);
  EXPECT_EQ(whole.records[0].field("K"), "k");
  for (std::size_t length = 0; length < text.size(); ++length) EXPECT_EQ(parse_xml(text.substr(0, length)).name, "");
}

TEST(StoppedS3, IsTriedAFewTimesAndNamed) {
  const DeadS3 dead(false);
  expect_fault(Fault::unavailable, "S3 at http://127.0.0.1", [&] { dead.bucket->get("key"); });
  EXPECT_EQ(dead.bucket->totals().requests, 4);
  expect_fault(Fault::unavailable, "DELETE key", [&] { dead.bucket->remove("key"); });
  EXPECT_EQ(dead.bucket->totals().requests, 5);
}

using RealBucket = WithS3;

TEST_F(RealBucket, AnyKeyIsSignedStoredAndListed) {
  const std::vector<std::string> letters{"a", "Z", " ", "+", "%41", "&", "=", "?",
                                         "#", "é", "~", "*", ".x",  "<", "'", "/b"};
  std::map<std::string, std::uint64_t> stored;
  for (int i = 0; i < 40; ++i) {
    std::string key = std::to_string(i) + '-';
    for (int length = 0; length < 5; ++length) key += letters[below(letters.size())];
    const std::string bytes = noise(i % 10 == 0 ? 0 : below(3000));
    EXPECT_FALSE(bucket->has(key));
    bucket->put(key, bytes);
    EXPECT_TRUE(bucket->has(key));
    EXPECT_TRUE(bucket->get(key) == bytes) << key;
    bucket->list(key, [&](const Bucket::Object& object) { stored[object.key] = object.size; });
    EXPECT_EQ(stored.at(key), bytes.size());
    bucket->remove(key);
    EXPECT_FALSE(bucket->get(key));
  }
  EXPECT_EQ(stored.size(), 40);
  bucket->remove("never there");
}

TEST_F(RealBucket, RangesEndWithTheObject) {
  bucket->put("key", "hello");
  EXPECT_EQ(bucket->get_range("key", 1, 3), "ell");
  EXPECT_EQ(bucket->get_range("key", 3, 100), "lo");
  EXPECT_EQ(bucket->get_range("key", 5, 1), "");
  EXPECT_EQ(bucket->get_end("key", 2), "lo");
  EXPECT_EQ(bucket->get_end("key", 100), "hello");
  EXPECT_FALSE(bucket->get_range("other", 0, 1));
}

TEST_F(RealBucket, AListingGoesOnPastItsFirstPage) {
  constexpr std::size_t kCount = 1010;
  const auto began = std::chrono::system_clock::now() - std::chrono::seconds(2);
  transfer_in_parallel(kCount, [&](std::size_t i) { bucket->put("many/" + std::to_string(i), ""); });
  bucket->put("other", "");
  std::multiset<std::string> keys;
  bucket->list("many/", [&](const Bucket::Object& object) {
    keys.insert(object.key);
    EXPECT_GT(object.modified, began);
  });
  EXPECT_EQ(keys.size(), kCount);
  for (std::size_t i = 0; i < kCount; ++i) EXPECT_EQ(keys.count("many/" + std::to_string(i)), 1);
}

TEST_F(RealBucket, ALargeFileGoesInParts) {
  const std::string bytes = noise((33 << 20) + 3);
  const BucketTotals before = bucket->totals();
  bucket->put_file("large", memory_file("large", bytes).get());
  EXPECT_GE(bucket->totals().requests - before.requests, 5);
  const Fd copy = memory_file("copy", "what was here");
  ASSERT_TRUE(bucket->get_file("large", copy.get()));
  EXPECT_TRUE(read_file("/proc/self/fd/" + std::to_string(copy.get())) == bytes);
  EXPECT_FALSE(bucket->get_file("other", copy.get()));
}

TEST_F(RealBucket, WrongCredentialsAreNamed) {
  const AwsVariables wrong({{"AWS_SECRET_ACCESS_KEY", "wrong"}, {"AWS_SESSION_TOKEN", ""}});
  expect_fault(Fault::invalid, "Check AWS_ACCESS_KEY_ID", [&] { Bucket(url).prepare(); });
  expect_fault(Fault::unavailable, "SignatureDoesNotMatch", [&] { Bucket(url).get("key"); });
  const AwsVariables none({{"AWS_ACCESS_KEY_ID", ""}, {"AWS_SECRET_ACCESS_KEY", ""}});
  expect_fault(Fault::invalid, "Set AWS_ACCESS_KEY_ID", [&] { Bucket(url).prepare(); });
}

TEST_F(RealBucket, AMissingBucketIsNotAMissingObject) {
  expect_fault(Fault::unavailable, "NoSuchBucket",
               [] { Bucket(environment_value("TERCET_TEST_S3") + "-never-made").get("key"); });
}

}  // namespace
}  // namespace tercet::sandbox
