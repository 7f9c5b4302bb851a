#include "report/render.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "ir/error.hpp"
#include "platform/json.hpp"
#include "platform/text.hpp"
#include "report/page.hpp"

namespace cupola::report {
namespace {

using Json = nlohmann::json;
using Rows = std::vector<std::vector<std::string>>;

// "a", "a.b" and "a.b.c", for a group of the module "a.b.c".
std::vector<std::string> ancestry(const Json& group) {
  std::vector<std::string> paths;
  if (group.at("modules").empty()) return paths;
  const std::string path = group.at("modules").at(0);
  for (size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', dot + 1)) {
    paths.push_back(path.substr(0, dot));
  }
  paths.push_back(path);
  return paths;
}

struct Total {
  int64_t groups = 0;
  double seconds = 0, roofline_seconds = 0;
  uint64_t bytes = 0, flops = 0;

  // A group, or the total of a module.
  void add(const Json& part) {
    groups += part.value("groups", 1);
    seconds += part.at("seconds").get<double>();
    roofline_seconds += part.at("roofline_seconds").get<double>();
    bytes += part.at("bytes").get<uint64_t>();
    flops += part.at("flops").get<uint64_t>();
  }
};

Total total_of(const Json& part) {
  Total total;
  total.add(part);
  return total;
}

std::string percent(double part, double whole) { return whole > 0 ? fmt::format("{:.1f}%", 100 * part / whole) : "-"; }

std::string joined(const Json& list) {
  std::string text;
  for (const Json& each : list) {
    text += (text.empty() ? "" : ", ") + (each.is_string() ? each.get<std::string>() : each.dump());
  }
  return text;
}

class ProfileTables {
 public:
  explicit ProfileTables(const Json& profile) : profile_(profile) {
    for (const Json& group : profile.at("groups")) all_.add(group);
  }

  std::string text() const { return heading() + in_order() + by_kind() + by_module(); }

 private:
  static constexpr size_t kNumbers = 6;

  static std::string table(std::string_view title, const char* first, std::initializer_list<const char*> last,
                           Rows rows) {
    if (rows.empty()) return "";
    rows.insert(rows.begin(), {first, "us", "share", "bytes", "MFLOP", "roofline"});
    rows[0].insert(rows[0].end(), last.begin(), last.end());
    return fmt::format("\n{}\n{}", title, table_text(rows, kNumbers));
  }

  std::vector<std::string> row(int64_t first, const Total& total, std::initializer_list<std::string> last) const {
    std::vector<std::string> cells = {
        std::to_string(first),
        fmt::format("{:.2f}", total.seconds * 1e6),
        percent(total.seconds, all_.seconds),
        bytes_text(total.bytes),
        total.flops > 0 ? fmt::format("{:.1f}", static_cast<double>(total.flops) / 1e6) : "-",
        percent(total.roofline_seconds, total.seconds)};
    cells.insert(cells.end(), last);
    return cells;
  }

  std::string heading() const {
    const double seconds = profile_.at("seconds");
    std::string peaks = fmt::format("{:.0f} GB/s", profile_.at("peak_bytes_per_second").get<double>() / 1e9);
    for (const auto& [type, rate] : profile_.at("peak_flops_per_second").items()) {
      peaks += fmt::format(", {:.0f} GFLOP/s in {}", rate.get<double>() / 1e9, type);
    }
    Rows rows = {{"device", joined({profile_.at("device"), profile_.at("fingerprint")})}, {"measured peaks", peaks}};
    for (const Json& input : profile_.at("inputs")) {
      rows.push_back({"input", fmt::format("{} {} [{}]", input.at("name").get<std::string>(),
                                           input.at("dtype").get<std::string>(), joined(input.at("shape")))});
    }
    return fmt::format("one call takes {:.1f} us, at {} of the roofline; its {} groups add up to {:.1f} us\n{}",
                       seconds * 1e6, percent(all_.roofline_seconds, seconds), all_.groups, all_.seconds * 1e6,
                       table_text(rows));
  }

  std::string in_order() const {
    Rows rows;
    for (const Json& group : profile_.at("groups")) {
      const int64_t runs = group.at("runs");
      const std::string work = group.at("work").get<std::string>() + (runs > 1 ? fmt::format(", {} times", runs) : "");
      rows.push_back(row(std::ssize(rows), total_of(group),
                         {group.at("bound"), work, group.at("tactic"), joined(group.at("modules"))}));
    }
    return table("groups, in order", "#", {"bound", "work", "tactic", "modules"}, std::move(rows));
  }

  std::string by_kind() const {
    std::map<std::pair<std::string, std::string>, Total> totals;
    for (const Json& group : profile_.at("groups")) totals[{group.at("work"), group.at("tactic")}].add(group);
    if (std::ssize(totals) == all_.groups) return "";
    std::vector<std::pair<std::pair<std::string, std::string>, Total>> kinds(totals.begin(), totals.end());
    std::ranges::stable_sort(kinds, std::greater(), [](const auto& kind) { return kind.second.seconds; });
    Rows rows;
    for (const auto& [kind, total] : kinds) rows.push_back(row(total.groups, total, {kind.first, kind.second}));
    return table("equal groups together", "groups", {"work", "tactic"}, std::move(rows));
  }

  std::string by_module() const {
    Rows rows;
    for (const Json& module : profile_.at("modules")) {
      const Total total = total_of(module);
      if (total.groups == 1 || total.seconds < all_.seconds / 50) continue;
      rows.push_back(row(total.groups, total, {module.at("name")}));
    }
    return table("modules of several groups that take 2% or more", "groups", {"module"}, std::move(rows));
  }

  const Json& profile_;
  Total all_;
};

// A partition has a profile for each of its engines.
const Json& profiles_in(const Json& report, Json& storage) {
  if (report.at("kind") == "profile") return storage = Json::array({report});
  const Json& engines = report.at("kind") == "partition" ? report.at("engines") : storage;
  const auto is_profile = [](const Json& engine) { return engine.at("kind") == "profile"; };
  if (!engines.is_array() || !std::all_of(engines.begin(), engines.end(), is_profile)) {
    fail(ErrorKind::InvalidArgument, "only a profile can be rendered as text or as a trace");
  }
  return engines;
}

std::string text_of(const Json& report) {
  Json storage;
  const Json& profiles = profiles_in(report, storage);
  if (report.at("kind") == "profile") return ProfileTables(report).text();
  std::string text = "the operators that run in PyTorch are not timed\n";
  for (size_t i = 0; i < profiles.size(); ++i) {
    text += fmt::format("\nengine {}: {}", i + 1, ProfileTables(profiles[i]).text());
  }
  return text;
}

// Chrome's trace events. The groups lie end to end, each under the modules that hold it.
std::string trace_of(const Json& report) {
  Json storage, events = Json::array();
  std::vector<std::string> open;
  int64_t nanoseconds = 0;
  const auto add = [&](const char* phase, const std::string& name) -> Json& {
    const double microseconds = static_cast<double>(nanoseconds) / 1e3;
    return events.emplace_back(Json{{"ph", phase}, {"name", name}, {"ts", microseconds}, {"pid", 1}, {"tid", 1}});
  };
  const auto enter = [&](const std::vector<std::string>& paths) {
    const size_t shared = std::ranges::mismatch(open, paths).in1 - open.begin();
    for (; open.size() > shared; open.pop_back()) add("E", open.back());
    while (open.size() < paths.size()) add("B", open.emplace_back(paths[open.size()]))["cat"] = "module";
  };
  add("M", "process_name")["args"]["name"] = "Cupola";
  add("M", "thread_name")["args"]["name"] = report.at("device");
  for (const Json& profile : profiles_in(report, storage)) {
    for (const Json& group : profile.at("groups")) {
      enter(ancestry(group));
      add("B", group.at("work")).update({{"cat", "group"}, {"args", group}});
      nanoseconds += static_cast<int64_t>(std::clamp(group.at("seconds").get<double>() * 1e9, 1.0, 1e13));
      add("E", group.at("work"));
    }
    enter({});
  }
  return json_text({{"displayTimeUnit", "ns"}, {"traceEvents", events}});
}

std::string page_of(const Json& report) {
  const auto is_engine = [](const Json& engine) { return engine.at("kind") == "engine"; };
  const bool drawable = report.at("kind") == "partition"
                            ? std::all_of(report.at("engines").begin(), report.at("engines").end(), is_engine)
                            : is_engine(report);
  if (!drawable) fail(ErrorKind::InvalidArgument, "only the report of an engine or a partition can be drawn");
  // Only `<` can end a script element, and in JSON it occurs in strings alone.
  std::string data;
  for (const char letter : json_text(report)) data += letter == '<' ? "\\u003c" : std::string(1, letter);
  return std::string(kPageHead) + "<style>\n" + kPageStyle + "</style>\n" +
         "<script type=\"application/json\" id=\"report\">" + data + "</script>\n<script>\n" + kPageCharts +
         kPageScript + "</script>\n";
}

}  // namespace

std::string json_text(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

Json module_totals(const Json& groups) {
  std::vector<std::string> order;
  std::map<std::string, Total> totals;
  for (const Json& group : groups) {
    for (const std::string& path : ancestry(group)) {
      if (!totals.contains(path)) order.push_back(path);
      totals[path].add(group);
    }
  }
  Json list = Json::array();
  for (const std::string& path : order) {
    const Total& total = totals[path];
    list.push_back({{"name", path},
                    {"groups", total.groups},
                    {"seconds", total.seconds},
                    {"bytes", total.bytes},
                    {"flops", total.flops},
                    {"roofline_seconds", total.roofline_seconds}});
  }
  return list;
}

std::string render(std::string_view json, std::string_view format) {
  const auto write = format == "text" ? text_of : format == "trace" ? trace_of : format == "html" ? page_of : nullptr;
  if (write == nullptr) fail(ErrorKind::InvalidArgument, "unknown format '{}': expected text, trace or html", format);
  try {
    return write(parse_json(json));
  } catch (const Json::exception& error) {
    fail(ErrorKind::InvalidArgument, "this is not one of Cupola's reports: {}", error.what());
  }
}

}  // namespace cupola::report
