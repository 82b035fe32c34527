#include "remote/xml.h"

#include <expat.h>

#include <memory>

namespace tercet::sandbox {
namespace {

struct XmlReading {
  XmlDocument root;
  XmlRecord child;
  std::string text;
  int depth = 0;

  static void start(void* context, const char* /*name*/, const char** /*attributes*/) {
    auto& reading = *static_cast<XmlReading*>(context);
    ++reading.depth;
    reading.text.clear();
  }

  static void add_text(void* context, const char* text, int length) {
    static_cast<XmlReading*>(context)->text.append(text, length);
  }

  static void end(void* context, const char* name) { static_cast<XmlReading*>(context)->close(name); }

  void close(const char* name) {
    --depth;
    if (depth == 0) {
      root.name = name;
    } else if (depth == 2) {
      child.fields[name] = text;
    } else if (depth == 1 && child.fields.empty()) {
      root.fields[name] = text;
    } else if (depth == 1) {
      root.records.push_back({name, std::exchange(child.fields, {})});
    }
  }
};

}  // namespace

std::string XmlRecord::field(const std::string& key) const {
  const auto found = fields.find(key);
  return found == fields.end() ? "" : found->second;
}

XmlDocument parse_xml(std::string_view text) {
  // While it completes an upload, S3 sends spaces, which XML does not allow before its declaration.
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \r\n")));
  const std::unique_ptr<XML_ParserStruct, decltype(&XML_ParserFree)> parser(XML_ParserCreate(nullptr), XML_ParserFree);
  XmlReading reading;
  XML_SetUserData(parser.get(), &reading);
  XML_SetElementHandler(parser.get(), XmlReading::start, XmlReading::end);
  XML_SetCharacterDataHandler(parser.get(), XmlReading::add_text);
  if (XML_Parse(parser.get(), text.data(), static_cast<int>(text.size()), XML_TRUE) != XML_STATUS_OK) return {};
  return std::move(reading.root);
}

}  // namespace tercet::sandbox
