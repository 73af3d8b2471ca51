#include "report/markup.h"

#include <sstream>

#include "report/text_report.h"

namespace attncheck {

Element Element::add_child(const char* tag, const std::string& content) {
  return Element(node_.append_child(tag)).append_text(content);
}

Element Element::set_attribute(const char* attribute, const std::string& value) {
  node_.append_attribute(attribute) = make_printable(value).c_str();
  return *this;
}

Element Element::set_attribute(const char* attribute, int64_t value) {
  return set_attribute(attribute, std::to_string(value));
}

Element Element::append_text(const std::string& content) {
  if (!content.empty())
    node_.append_child(pugi::node_pcdata).set_value(make_printable(content).c_str());
  return *this;
}

std::string MarkupDocument::to_xml() const { return serialize_document(pugi::format_default); }

std::string MarkupDocument::to_html() const {
  return serialize_document(pugi::format_raw | pugi::format_no_declaration |
                            pugi::format_no_empty_element_tags);
}

std::string MarkupDocument::serialize_document(unsigned flags) const {
  std::ostringstream out;
  document_.save(out, " ", flags, pugi::encoding_utf8);
  return out.str();
}

}  // namespace attncheck
