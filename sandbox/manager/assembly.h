#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "image/recipe.h"
#include "manager/templates.h"
#include "manager/uploads.h"
#include "manager/workbench.h"

namespace tercet::sandbox {

// One run of a recipe: begin, apply each step, finish. A step that changes the disk is cached, as a snapshot of the
// disk alone, under a hash of the step and of all that it starts from. A guest boots only when a step is not cached.
class Assembly {
 public:
  // `wanted` has the shape and the build's mark.
  Assembly(Services& services, Templates& templates, const Uploads& uploads, const Recipe& recipe, SnapshotInfo wanted,
           Onlooker onlooker);

  void begin();
  void apply(const Step& step);
  // Boots the disk afresh, so that the template is the same whichever steps were cached.
  StoredSnapshot finish(int least_free_mib);
  const SourceRecord& result() const { return stage_.record; }

 private:
  using Words = std::vector<std::string>;

  struct Stage {
    SourceRecord record;
    Variables arguments;  // from Docker's ARG: commands see them, and sandboxes do not
    Image image;
    std::optional<Snapshot> disk;  // unset while it is the bare image
    std::string disk_identity;
  };

  void begin_from_image(const std::string& reference);
  void begin_from_template(const std::string& name);
  void begin_next_stage(const Step& step);
  Workbench& boot(Stage& stage, std::optional<Workbench>& bench);
  void change_disk(const Words& description, const std::function<void(Workbench&)>& change);
  bool take_from_cache(const std::string& name);
  void put_in_cache(const std::string& name, StoredSnapshot disk);
  Workbench& bench() { return boot(stage_, bench_); }
  Variables variables() const;
  std::string expand(const std::string& word) const;

  void set_variables(const Step& step);
  void run(const Words& words);
  void copy(const Step& step);
  void set_folder(const std::string& folder);
  void set_user(const std::string& user, bool with_sudo);

  Services& services_;
  Templates& templates_;
  const Uploads& uploads_;
  const Recipe& recipe_;
  const bool like_docker_ = recipe_.dialect == Dialect::docker;
  const Onlooker onlooker_;
  SnapshotInfo wanted_;
  bool forced_ = recipe_.force;

  Stage stage_;
  std::optional<Workbench> bench_;  // if set, it runs on that stage's disk
  std::vector<Stage> earlier_;
  std::optional<Workbench> donor_;  // if set, it runs on the disk of the stage that was last copied from
  std::size_t donor_stage_ = 0;
};

}  // namespace tercet::sandbox
