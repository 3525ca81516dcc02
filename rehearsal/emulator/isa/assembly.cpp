#include "isa/assembly.h"

#include <cctype>
#include <cstdlib>

namespace gpu {
namespace {

using Kind = Operand::Kind;

// Splits at commas and spaces, but not inside brackets.
std::vector<std::string> split(const std::string& text) {
  std::vector<std::string> words(1);
  int depth = 0;
  for (const char letter : text + ' ') {
    depth += (letter == '[' || letter == '(') - (letter == ']' || letter == ')');
    if (depth || (letter != ',' && !std::isspace(letter))) {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  words.pop_back();
  return words;
}

// Removes `before` and `after` from the ends of `word` if it has both, and says whether it had.
bool unwrap(std::string& word, std::string_view before, std::string_view after) {
  if (!word.starts_with(before) || !word.ends_with(after)) return false;
  word = word.substr(before.size(), word.size() - before.size() - after.size());
  return true;
}

std::optional<Operand> parse_plain(const std::string& word) {
  static const std::map<std::string, Operand> named = {
      {"vcc", Operand::scalar(kVcc)},
      {"vcc_lo", Operand::scalar(kVcc)},
      {"vcc_hi", Operand::scalar(kVcc + 1)},
      {"exec", Operand::scalar(kExec)},
      {"exec_lo", Operand::scalar(kExec)},
      {"exec_hi", Operand::scalar(kExec + 1)},
      {"m0", Operand::scalar(kM0)},
      {"null", Operand::scalar(kNull)},
      {"off", {}},
      {"src_scc", {.kind = Kind::scc}},
      {"src_shared_base", {.kind = Kind::aperture, .bits = kSharedBase}},
      {"src_private_base", {.kind = Kind::aperture, .bits = kPrivateBase}},
  };
  if (const auto found = named.find(word); found != named.end()) return found->second;
  if ((word[0] == 'v' || word[0] == 's') && (std::isdigit(word[1]) || word[1] == '[')) {
    return Operand{.kind = word[0] == 'v' ? Kind::vector : Kind::scalar,
                   .high = word.ends_with(".h"),
                   .index = std::stoi(word.substr(word[1] == '[' ? 2 : 1))};
  }
  if (!std::isdigit(word[word[0] == '-'])) return std::nullopt;
  if (word.contains('.')) return Operand{.kind = Kind::real, .bits = to_bits(std::stod(word))};
  const Kind kind = word.starts_with("0x") ? Kind::literal : Kind::integer;
  return Operand{.kind = kind, .bits = std::stoull(word, nullptr, 0)};
}

std::optional<Operand> parse_operand(std::string word) {
  const bool negate =
      unwrap(word, "neg(", ")") || (!std::isdigit(word[1]) && unwrap(word, "-", ""));
  const bool absolute = unwrap(word, "|", "|");
  unwrap(word, "lit(", ")");
  auto operand = parse_plain(word);
  if (operand) {
    operand->negate = negate;
    operand->absolute = absolute;
  }
  return operand;
}

std::vector<int> numbers_in(std::string text) {
  std::vector<int> numbers;
  for (char* at = text.data(); *at;) {
    if (std::isdigit(at[*at == '-'])) {
      numbers.push_back(std::strtol(at, &at, 0));
    } else {
      at++;
    }
  }
  return numbers;
}

}  // namespace

Assembly::Assembly(const std::string& text, u16 immediate) : immediate(immediate) {
  const auto words = split(text);
  name = words.at(0);
  for (const char* suffix : {"_dpp", "_e32", "_e64"}) unwrap(name, "", suffix);
  if (unwrap(name, "v_dual_", "")) name.insert(0, "v_");
  for (const auto& word : std::span(words).subspan(1)) {
    if (const auto operand = parse_operand(word)) {
      operands.push_back(*operand);
    } else {
      const std::string modifier = word.substr(0, word.find(':'));
      modifiers[modifier] = numbers_in(word.substr(modifier.size()));
    }
  }
}

std::optional<std::vector<int>> Assembly::take_list(const std::string& modifier) {
  auto node = modifiers.extract(modifier);
  return node ? std::optional(node.mapped()) : std::nullopt;
}

int Assembly::take(const std::string& modifier, int absent) {
  const auto list = take_list(modifier);
  if (!list) return absent;
  return list->empty() ? 1 : list->front();
}

int Assembly::take_mask(const std::string& modifier, int absent) {
  const auto list = take_list(modifier);
  if (!list) return absent;
  int mask = 0;
  for (size_t place = 0; place < list->size(); place++) mask |= (*list)[place] << place;
  return mask;
}

}  // namespace gpu
