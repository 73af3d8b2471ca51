// Builds XML and HTML documents as trees. All text is escaped on output.
#pragma once

#include <pugixml.hpp>
#include <string>

namespace attncheck {

// A handle to a node of a MarkupDocument.
class Element {
 public:
  explicit Element(pugi::xml_node node) : node_(node) {}

  // Appends a child, and returns it.
  Element add_child(const char* tag, const std::string& content = "");
  // These return the element itself.
  Element set_attribute(const char* attribute, const std::string& value);
  Element set_attribute(const char* attribute, int64_t value);
  Element append_text(const std::string& content);

 private:
  pugi::xml_node node_;
};

class MarkupDocument {
 public:
  Element get_root() { return Element(document_); }

  std::string to_xml() const;
  // Serializes without indentation. Only line breaks inside text nodes are retained.
  std::string to_html() const;

 private:
  std::string serialize_document(unsigned flags) const;

  pugi::xml_document document_;
};

}  // namespace attncheck
