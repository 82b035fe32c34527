#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tercet::sandbox {

// A document as shallow as S3's answers: fields under the root, some of which have fields of their own.
struct XmlRecord {
  std::string name;
  std::map<std::string, std::string> fields;

  std::string field(const std::string& key) const;  // empty if there is none
};

struct XmlDocument : XmlRecord {
  std::vector<XmlRecord> records;
};

// The root, which has no name if the text is not well-formed.
XmlDocument parse_xml(std::string_view text);

}  // namespace tercet::sandbox
