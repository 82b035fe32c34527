#include <gtest/gtest.h>

#include "guest/accounts.h"
#include "guest/module_index.h"

namespace tercet::sandbox::agent {
namespace {

using Numbers = std::vector<std::uint32_t>;
using Files = std::vector<std::string>;

Accounts sample_accounts() {
  return {"# a comment\n\nroot:x:0:0:root:/root:/bin/sh\r\nbroken\nann:x:1000:100::/home/ann\r\n",
          "users:x:100:\nsudo:x:27:anna,ann\r\nvideo:x:44:anna\n"};
}

TEST(Accounts, FindUsersAsAContainerRuntimeDoes) {
  const Accounts accounts = sample_accounts();
  for (const char* who : {"ann", "1000"}) {
    const User user = accounts.find(who);
    EXPECT_EQ(std::tie(user.name, user.uid, user.home), std::tuple("ann", 1000U, "/home/ann"));
    EXPECT_EQ(user.groups, (Numbers{100, 27}));
  }
  EXPECT_EQ(accounts.find("ann:video").groups, Numbers{44});
  EXPECT_EQ(accounts.find("").home, "/root");
  const User stranger = accounts.find("5:6");
  EXPECT_EQ(std::tie(stranger.name, stranger.uid, stranger.gid, stranger.home), std::tuple("5", 5U, 6U, "/"));
  EXPECT_EQ(Accounts("", "").find("root:root").uid, 0U);
  for (const char* who : {"bob", "ann:nobody", "-1", "4294967295", "4294967296", "broken"})
    EXPECT_THROW(accounts.find(who), wire::Refusal) << who;
}

TEST(Accounts, ResolvePathsInTheUsersHome) {
  const User ann = sample_accounts().find("ann");
  EXPECT_EQ(resolve_path("", {}, ann), "/home/ann");
  EXPECT_EQ(resolve_path("", {"", "/app"}, ann), "/app");
  EXPECT_EQ(resolve_path("~/a/", {}, ann), "/home/ann/a");
  EXPECT_EQ(resolve_path("./a/../../b", {"", "/app"}, ann), "/home/b");
  EXPECT_EQ(resolve_path("a", {}, Accounts("", "").find("")), "/a");
  EXPECT_THROW(resolve_path("~root/a", {}, ann), wire::Refusal);
  EXPECT_THROW(resolve_path(std::string("a\0b", 3), {}, ann), wire::Refusal);
}

TEST(ModuleIndex, OrdersModulesAfterWhatTheyNeed) {
  const ModuleIndex index{"n/bridge.ko: n/stp.ko n/llc.ko\nn/stp.ko: n/llc.ko\nn/llc.ko:\nc/crc-a.ko:\nb/loop.ko:\n",
                          "# comment\nalias rtnl-link-bridge bridge\nalias block-major-7-* loop\nalias crc crc_a\n",
                          "softdep stp pre: crc post: loop\nsoftdep loop pre: stp\n"};
  EXPECT_EQ(index.files_for("rtnl-link-bridge"),
            (Files{"c/crc-a.ko", "n/llc.ko", "n/stp.ko", "b/loop.ko", "n/bridge.ko"}));
  EXPECT_EQ(index.files_for("block-major-7-0").back(), "b/loop.ko");
  EXPECT_EQ(index.files_for("crc_a"), Files{"c/crc-a.ko"});
  EXPECT_EQ(index.files_for("block-major-70"), Files{});
}

}  // namespace
}  // namespace tercet::sandbox::agent
