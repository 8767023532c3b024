#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "core/uniform.h"
#include "scheduler/scheduler.h"

namespace tenon {

constexpr int64_t kPageSize = 4;

inline Limits small_limits(std::vector<CacheGroup> groups = {{.num_pages = 12}}) {
  return {.max_model_len = 48,
          .max_num_seqs = 4,
          .max_num_batched_tokens = 10,
          .least_share = 3,
          .page_size = kPageSize,
          .groups = std::move(groups),
          .max_idle_pages = 1000,
          .enable_prefix_caching = true};
}

inline void expect(bool condition, const char* rule) {
  if (!condition) throw std::logic_error(rule);
}

/// Stands in for the model, and throws if the scheduler breaks a rule. A slot of its cache holds a hash of the salt and
/// the tokens up to that position, as real keys do. A recurrent state holds that hash too, but gets it only by taking
/// in one token after another.
class Simulation {
 public:
  /// Its keys are NaN, and spoil those of the whole chunk, as a masked NaN does in attention.
  static constexpr TokenId kPoison = 99;

  struct Request {
    int64_t max_tokens = 1;
    std::optional<ClientId> client;
    bool is_scored = false;
    std::string salt;
    AdapterId adapter = kNoAdapter;
    int num_rewrites = 0;
  };

  struct Record {
    int64_t arrival;
    std::vector<TokenId> tokens;  ///< The prompt, and what has been committed.
    std::string salt;
    int64_t num_scores = 0;  ///< Still to come.
    bool is_paused = false;
    int num_rewrites = 0;
  };

  /// What a step gave one sequence.
  struct Grant {
    RequestId id;
    int64_t num_tokens;
    bool is_decode;

    bool operator==(const Grant&) const = default;
  };

  explicit Simulation(const Limits& limits = small_limits(), bool looks_ahead = false)
      : scheduler(limits), limits_(limits), looks_ahead_(looks_ahead), states_(limits.num_state_slots, 1) {
    for (const CacheGroup& group : limits.groups) slots_.emplace_back(group.num_pages * kPageSize);
  }

  RequestId add(const std::vector<TokenId>& prompt, const Request& request) {
    const int64_t length = std::ssize(prompt);
    Sequence sequence{.id = next_id_,
                      .client = request.client.value_or(-1 - next_id_),
                      .params = {.cache_salt = request.salt, .adapter = request.adapter},
                      .tokens = prompt,
                      .prompt_length = length,
                      .max_length = length + request.max_tokens,
                      .is_kept = request.num_rewrites > 0};
    if (request.is_scored) sequence.params.prompt_logprobs = 0;
    scheduler.add(std::move(sequence));
    unfinished[next_id_] = {num_steps,           prompt, request.salt, request.is_scored ? length - 1 : 0, false,
                            request.num_rewrites};
    return next_id_++;
  }

  void remove(RequestId id) {
    scheduler.remove(id);
    unfinished.erase(id);
  }

  void set_paused(RequestId id, bool is_paused) {
    is_paused ? scheduler.pause(id) : scheduler.resume(id);
    unfinished.at(id).is_paused = is_paused;
  }

  std::vector<Grant> step() {
    std::vector<TokenOutput> outputs;
    const bool tries_drafts = limits_.max_draft_tokens > 0 && random_() % 4 > 0;
    // As for a drafter that needs the last tokens.
    if (!scheduler.may_look_ahead() || (tries_drafts && !queued_.empty() && random_() % 4 == 0)) {
      collect(outputs);
      for (const TokenOutput& output : outputs) take(output);
      return {};
    }
    const Schedule& schedule = scheduler.schedule();
    if (tries_drafts) add_drafts(schedule);
    expect(std::ranges::is_sorted(std::span(schedule.chunks).first(schedule.num_decodes), std::greater(), &Chunk::end),
           "the longest decodes come first");
    std::vector<Pick> earlier = std::exchange(queued_, {});
    const std::vector<Addresses> as_queued = addresses_of(schedule, earlier);
    scheduler.receive(earlier);
    expect(addresses_of(schedule, {}) == as_queued, "a chunk stays where the device has put it");
    write_drafts(schedule);
    std::vector<Grant> grants = check(schedule, !earlier.empty());
    for (size_t group = 0; group < slots_.size(); ++group) write(schedule, group);
    if (!states_.empty()) carry_states(schedule);
    picked_.clear();
    std::vector<Scores> scores;
    for (const Chunk& chunk : schedule.chunks) read_and_sample(chunk, scores);
    scheduler.advance(earlier, scores, outputs);
    if (!looks_ahead_) collect(outputs);
    for (const TokenOutput& output : outputs) take(output);
    ++num_steps;
    return grants;
  }

  /// A step that throws halfway leaves anything in the cache.
  void fail() {
    if (scheduler.may_look_ahead()) add_drafts(scheduler.schedule());
    if (random_() % 2 == 0) scheduler.receive(queued_);
    for (std::vector<uint64_t>& slots : slots_) std::ranges::fill(slots, 1);
    std::ranges::fill(states_, 1);
    queued_.clear();
    scheduler.recover();
  }

  void finish(RequestId id) {
    while (unfinished.contains(id)) step();
  }

  /// Runs one request, and says how many of its tokens were cached.
  int64_t cached_of(const std::vector<TokenId>& prompt, const std::string& salt = "") {
    const int64_t before = scheduler.stats().num_cached_tokens;
    finish(add(prompt, {.salt = salt}));
    return scheduler.stats().num_cached_tokens - before;
  }

  Scheduler scheduler;
  std::map<RequestId, Record> unfinished;
  std::vector<TokenId> last_computed;  ///< The tokens of the request that ended last, but for its final one.
  int64_t num_steps = 0;
  int64_t num_errors = 0;
  int64_t num_moved_chunks = 0;  ///< By right drafts, after they had been scheduled.
  bool drafts_poison = false;

 private:
  static constexpr uint64_t kNan = 0;

  /// What a chunk reads and writes.
  struct Addresses {
    int64_t end;
    std::vector<PageId> pages;
    std::vector<PageId> states;

    bool operator==(const Addresses&) const = default;
  };

  /// Element i is the key of position i.
  static std::vector<uint64_t> keys_of(const std::string& salt, std::span<const TokenId> tokens) {
    std::vector<uint64_t> keys;
    keys.reserve(tokens.size());
    uint64_t hash = std::hash<std::string>()(salt);
    for (const TokenId token : tokens) keys.push_back(hash = mix_bits(hash + token));
    return keys;
  }

  static TokenId token_after(uint64_t key) { return static_cast<TokenId>(key % 2); }

  static std::vector<TokenId> tokens_through_drafts(const Chunk& chunk) {
    std::vector<TokenId> tokens(chunk.sequence->tokens.begin(), chunk.sequence->tokens.begin() + chunk.end());
    tokens.insert(tokens.end(), chunk.drafts.begin(), chunk.drafts.end());
    return tokens;
  }

  void collect(std::vector<TokenOutput>& outputs) {
    std::vector<Pick> picks = std::exchange(queued_, {});
    scheduler.receive(picks);
    scheduler.advance(picks, {}, outputs);
  }

  /// As the device finds them, from what the host knew and from `picks` that it has yet to receive.
  std::vector<Addresses> addresses_of(const Schedule& schedule, std::span<const Pick> picks) {
    std::vector<Addresses> all;
    for (const Chunk& chunk : schedule.chunks) {
      const Sequence& sequence = *chunk.sequence;
      const auto first = std::ranges::find(picks, sequence.id, &Pick::request_id);
      const bool moves = first != picks.end() && first->is_finite;
      const int64_t accepted = moves ? std::ranges::count(picks, sequence.id, &Pick::request_id) - 1 : 0;
      num_moved_chunks += accepted > 0 ? 1 : 0;
      Addresses& own = all.emplace_back(Addresses{chunk.end_of_drafts() + accepted});
      for (size_t group = 0; group < slots_.size(); ++group) {
        const int64_t window = limits_.groups[group].window.value_or(INT32_MAX);
        const int64_t begin = std::max<int64_t>(sequence.num_computed + accepted - window + 1, 0);
        for (int64_t page = begin / kPageSize; page * kPageSize < own.end; ++page) {
          own.pages.push_back(sequence.page_tables[group].pages.at(page));
        }
      }
      own.states = sequence.recurrent.after_drafts;
      own.states.push_back(sequence.recurrent.final_slot(chunk.end()));
      if (!states_.empty()) own.states.push_back(sequence.recurrent.latest_after(accepted));
    }
    return all;
  }

  /// For some of the decodes.
  void add_drafts(const Schedule& schedule) {
    if (limits_.max_draft_tokens == 0 || !schedule.after_decodes().empty()) return;
    std::vector<int64_t> chosen;
    for (int64_t index = 0; index < schedule.num_decodes; ++index) {
      if (random_() % 4 > 0) chosen.push_back(index);
    }
    scheduler.add_drafts(chosen, 1 + static_cast<int64_t>(random_() % 6));
  }

  /// Most are right.
  void write_drafts(const Schedule& schedule) {
    for (const Chunk& chunk : schedule.after_decodes()) {
      std::vector<TokenId> tokens = chunk.sequence->tokens;
      for (TokenId& draft : chunk.drafts) {
        const TokenId right = token_after(keys_of(chunk.sequence->params.cache_salt, tokens).back());
        draft = tokens.emplace_back(drafts_poison && random_() % 200 == 0 ? kPoison
                                                                          : (random_() % 5 == 0 ? 1 - right : right));
      }
    }
  }

  std::vector<Grant> check(const Schedule& schedule, bool collects) const {
    const bool has_work = std::ranges::any_of(unfinished, [](const auto& entry) { return !entry.second.is_paused; });
    expect(!has_work || collects || !schedule.chunks.empty(), "some sequence advances");
    expect(std::ssize(schedule.chunks) <= limits_.max_num_seqs, "max_num_seqs holds");
    std::set<AdapterId> adapters = {kNoAdapter};
    for (const Chunk& chunk : schedule.chunks) adapters.insert(chunk.sequence->params.adapter);
    expect(std::ssize(adapters) <= 1 + limits_.max_adapters, "max_adapters holds");
    std::vector<Grant> grants;
    int64_t tokens = 0;
    for (const Chunk& chunk : schedule.chunks) {
      const bool decodes = std::ssize(grants) < schedule.num_decodes;
      expect(decodes ? chunk.num_tokens == 1 : chunk.num_tokens >= 1, "a decode is a single token");
      expect(decodes || !chunk.drafts.empty()
                 ? picked_.at(chunk.sequence->picked_row.value()) == chunk.sequence->tokens.back()
                 : !chunk.sequence->awaits_token,
             "a chunk's tokens are on the host, or where the last batch left them");
      expect(!unfinished.at(chunk.sequence->id).is_paused, "a paused sequence does not run");
      expect(std::ranges::count(grants, chunk.sequence->id, &Grant::id) == 0, "a sequence has one chunk");
      tokens += chunk.num_tokens + std::ssize(chunk.drafts);
      grants.push_back({chunk.sequence->id, chunk.num_tokens, decodes});
    }
    expect(tokens <= limits_.max_num_batched_tokens, "the budget holds");
    return grants;
  }

  /// The chunks of a step run side by side, so none may touch a slot that another writes.
  void carry_states(const Schedule& schedule) {
    std::map<PageId, RequestId> writers;
    for (const Chunk& chunk : schedule.chunks) {
      const Sequence& sequence = *chunk.sequence;
      const RecurrentState& slots = sequence.recurrent;
      const std::vector<TokenId> tokens = tokens_through_drafts(chunk);
      const bool is_spoiled = std::ranges::count(tokens, kPoison) > 0;
      uint64_t state =
          slots.latest == kNoPage ? std::hash<std::string>()(sequence.params.cache_salt) : states_.at(slots.latest);
      for (int64_t end = sequence.num_computed + 1; end <= chunk.end_of_drafts(); ++end) {
        state = is_spoiled || state == kNan ? kNan : mix_bits(state + tokens[end - 1]);
        PageId slot = end == chunk.end() ? slots.final_slot(end) : slots.slot_after(end);
        if (end > chunk.end()) slot = slots.after_drafts.at(end - chunk.end() - 1);
        if (slot == kNoPage && end < chunk.end()) continue;
        expect(writers.emplace(slot, sequence.id).second, "a state is written once in a step");
        expect(slot != slots.latest || end == chunk.end_of_drafts(),
               "only the last token writes the state that is read");
        states_.at(slot) = state;
      }
      for (const auto& [position, slot] : slots.snapshots) {
        expect(position > sequence.num_computed && position <= chunk.end(), "a snapshot lies in its chunk");
      }
    }
    for (const Chunk& chunk : schedule.chunks) {
      const auto writer = writers.find(chunk.sequence->recurrent.latest);
      expect(writer == writers.end() || writer->second == chunk.sequence->id, "no state is read while it is written");
    }
  }

  uint64_t& slot(size_t group, const Sequence& sequence, int64_t position) {
    return slots_[group].at(sequence.page_tables[group].pages.at(position / kPageSize) * kPageSize +
                            position % kPageSize);
  }

  void write(const Schedule& schedule, size_t group) {
    std::set<const uint64_t*> written;
    for (const Chunk& chunk : schedule.chunks) {
      const Sequence& sequence = *chunk.sequence;
      const std::vector<TokenId> tokens = tokens_through_drafts(chunk);
      const std::vector<uint64_t> keys = keys_of(sequence.params.cache_salt, tokens);
      const bool is_spoiled = std::ranges::count(tokens, kPoison) > 0;
      for (int64_t position = sequence.num_computed; position < chunk.end_of_drafts(); ++position) {
        expect(written.insert(&slot(group, sequence, position)).second, "a slot is written once in a step");
        slot(group, sequence, position) = is_spoiled ? kNan : keys[position];
      }
    }
  }

  void read_and_sample(const Chunk& chunk, std::vector<Scores>& scores) {
    const Sequence& sequence = *chunk.sequence;
    const std::vector<uint64_t> keys = keys_of(sequence.params.cache_salt, tokens_through_drafts(chunk));
    bool is_finite = true;
    for (size_t group = 0; group < slots_.size(); ++group) {
      const int64_t window = limits_.groups[group].window.value_or(INT32_MAX);
      for (int64_t at = std::max<int64_t>(sequence.num_computed - window + 1, 0); at < chunk.end_of_drafts(); ++at) {
        const uint64_t key = slot(group, sequence, at);
        expect(key == keys[at] || key == kNan, "a sequence reads the keys of its own salt and tokens");
        is_finite &= key != kNan;
      }
    }
    if (!states_.empty()) {
      const uint64_t state = states_.at(sequence.recurrent.final_slot(chunk.end()));
      expect(state == keys[chunk.end() - 1] || state == kNan, "a state has taken in its own tokens, each once");
      is_finite &= state != kNan;
    }
    if (sequence.awaits_scores()) {
      expect(sequence.num_computed <= sequence.num_scored, "no position that needs a score is skipped");
      const int64_t count = std::min(chunk.end(), sequence.prompt_length - 1) - sequence.num_scored;
      const Logprobs entries = {{.logprob = is_finite ? -1 : NAN}};
      scores.push_back({sequence.id, std::vector(std::max<int64_t>(count, 0), entries)});
    }
    bool is_reached = chunk.samples();
    for (int64_t end = chunk.end(); end <= chunk.end_of_drafts(); ++end) {
      picked_.push_back(token_after(keys[end - 1]));
      if (is_reached) queued_.push_back({sequence.id, picked_.back(), is_finite});
      is_reached = is_reached && end < chunk.end_of_drafts() && chunk.token_at(end) == picked_.back();
    }
  }

  void take(const TokenOutput& output) {
    Record& record = unfinished.at(output.request_id);
    const bool has_failed = output.finish_reason == FinishReason::kError;
    expect(has_failed == (std::ranges::count(record.tokens, kPoison) > 0),
           "only a request with a NaN of its own fails");
    num_errors += has_failed ? 1 : 0;
    if (!has_failed) {
      expect(output.token_id == token_after(keys_of(record.salt, record.tokens).back()),
             "no token is lost or repeated");
      expect(std::ssize(output.prompt_logprobs) == std::exchange(record.num_scores, 0), "a prompt is scored once");
    }
    if (output.finish_reason != FinishReason::kNone) last_computed = record.tokens;
    record.tokens.push_back(output.token_id);
    if (output.finish_reason == FinishReason::kNone) return;
    if (has_failed || record.num_rewrites-- == 0) return remove(output.request_id);
    // As for a drafting model: the last few tokens may have been wrong.
    record.tokens.resize(std::clamp<int64_t>(std::ssize(record.tokens) - static_cast<int64_t>(random_() % 4), 0, 44));
    record.tokens.push_back(static_cast<TokenId>(random_() % 2));
    record.is_paused = false;
    expect(scheduler.rewrite(output.request_id, record.tokens, 3), "a kept sequence can be rewritten");
  }

  Limits limits_;
  bool looks_ahead_;  ///< A batch is scheduled before the last one's tokens are known.
  std::vector<TokenId> picked_;
  std::vector<Pick> queued_;
  RequestId next_id_ = 0;
  std::mt19937 random_{7};
  std::vector<std::vector<uint64_t>> slots_;
  std::vector<uint64_t> states_;
};

}  // namespace tenon
