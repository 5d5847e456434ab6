#include "runtime/manifest/model.hpp"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "support/fail.hpp"
#include "support/quote.hpp"

namespace flashjit::detail {
namespace {

using Names = std::initializer_list<std::string_view>;

// Nothing in their configurations says so.
constexpr std::string_view kFamiliesWithSinks[] = {
    "deepseek_v4", "gpt_oss",       "granite_swa",          "granitemoe_swa",
    "hy_v4",       "mimo_v2_flash", "openai_privacy_filter"};

// As Python's `window=` makes it, and as transformers' own function is traced.
constexpr std::string_view kWindow = "scalar left: int; window(left, 0)";
constexpr std::string_view kTracedWindow =
    "scalar q0: int; scalar kv0: int; scalar size: int; "
    "q + q0 - size < kv + kv0 && kv + kv0 <= q + q0";

/// The part of a configuration that describes one stack of layers.
class Layers {
 public:
  explicit Layers(Field config) : config_(std::move(config)) {
    if (const auto type = config_.find("model_type")) family_ = normalised(type->text("a text"));
  }

  [[nodiscard]] const std::string& family() const { return family_; }

  /// The first of a setting's names that is given. False and 0 switch a setting off.
  [[nodiscard]] std::optional<Field> find(Names names) const {
    for (const std::string_view name : names) {
      if (auto found = config_.find(name); found && found->value != false && found->value != 0)
        return found;
    }
    return std::nullopt;
  }
  [[nodiscard]] bool has(Names names) const { return find(names).has_value(); }

  /// 0 if it is not given.
  [[nodiscard]] int size(Names names) const {
    constexpr int kMost = 1 << 24;
    const std::optional<Field> found = find(names);
    const int value = found ? found->integer() : 0;
    if (found && (value < 0 || value > kMost)) found->refuse(fmt::format("from 1 to {}", kMost));
    return value;
  }

  /// Likewise.
  [[nodiscard]] int head_size() const {
    if (const int own = size({"qk_nope_head_dim"})) return own + size({"qk_rope_head_dim"});
    if (const int own = size({"head_dim", "attention_head_dim", "kv_channels"})) return own;
    if (is_gemma()) return 256;  // their files leave out what is the default
    const int heads = size({"num_attention_heads", "n_head", "n_heads", "num_heads",
                            "attention_heads", "decoder_attention_heads"});
    return heads == 0
               ? 0
               : size({"embed_dim", "hidden_size", "n_embd", "n_embed", "d_model", "dim"}) / heads;
  }

  [[nodiscard]] bool slides() const {
    if (const auto types = find({"layer_types"})) {
      return std::ranges::any_of(types->items(), [](const Field& type) {
        return normalised(type.text("the type of a layer")) == "sliding_attention";
      });
    }
    if (const auto used = config_.find("use_sliding_window"); used && !used->flag()) return false;
    return has({"sliding_window"}) || (is_gemma() && family_ != "gemma" && omits("sliding_window"));
  }

  [[nodiscard]] bool is_capped() const {
    return has({"attn_logit_softcapping"}) ||
           (family_ == "gemma2" && omits("attn_logit_softcapping"));
  }
  [[nodiscard]] bool has_alibi() const {
    return has({"alibi"}) || family_ == "bloom" || family_ == "mpt";
  }
  [[nodiscard]] bool has_sinks() const {
    return std::ranges::count(kFamiliesWithSinks, family_) > 0;
  }

  [[nodiscard]] bool is_built_as(Names endings) const {
    const std::optional<Field> classes = find({"architectures"});
    return classes && std::ranges::any_of(classes->items(), [&](const Field& item) {
             const std::string name = item.text("the name of a class");
             return std::ranges::any_of(endings, [&](auto end) { return name.ends_with(end); });
           });
  }

 private:
  [[nodiscard]] bool is_gemma() const { return family_.starts_with("gemma"); }
  [[nodiscard]] bool omits(const char* key) const { return !config_.value.contains(key); }

  Field config_;
  std::string family_;
};

/// Python pads a head to this.
int padded(int head_size) { return (head_size + 7) / 8 * 8; }

/// Writes the entries of the calls that a model makes: plain ones, as engines and the drop-ins make
/// them, and those of transformers.
class EntryWriter {
 public:
  EntryWriter(const Field& root, const ModelTypes& types, bool trains)
      : whole_(root), text_(text_part(root)), types_(types), trains_(trains) {
    const int head_size = text_.head_size();
    if (head_size == 0) {
      fail(
          "{} has no head_dim, and not both hidden_size and num_attention_heads; expected a model "
          "with attention. If it leaves out its defaults, add head_dim",
          root.path);
    }
    if (text_.has({"relative_attention_num_buckets", "relative_attention"})) {
      fail(
          "{} has a relative position bias, whose expression it does not give; expected a "
          "manifest, such as one that FLASHJIT_RECORD has written",
          root.path);
    }
    base_["dtype"] = name_of(dtype());
    notes_.emplace_back(name_of(dtype()));
    describe_scores();
    add_text(head_size, text_.size({"v_head_dim"}));
    if (const int wide = text_.size({"global_head_dim"})) add_text(wide, 0);
    if (const int rank = text_.size({"kv_lora_rank"})) add_latent(rank);
    if (const auto vision = whole_.find({"vision_config"})) add_vision(Layers(*vision));
    if (types_.key_dtype)
      notes_.push_back(fmt::format("a cache of {}", name_of(*types_.key_dtype)));
  }

  [[nodiscard]] const Json& entries() const { return entries_; }
  [[nodiscard]] std::string summary() const {
    return fmt::format("{}: {}", in_quotes(whole_.family()), fmt::join(notes_, ", "));
  }

 private:
  static Field text_part(const Field& config) {
    const auto part =
        Layers(config).find({"text_config", "llm_config", "language_config", "thinker_config"});
    return part ? text_part(*part) : config;
  }

  [[nodiscard]] DType dtype() const {
    if (types_.dtype) return *types_.dtype;
    for (const Layers* layers : {&whole_, &text_}) {
      if (const auto found = layers->find({"dtype", "torch_dtype"})) return found->dtype();
    }
    return fp32;
  }

  void describe_scores() {
    std::string score = "score";
    if (text_.is_capped()) {
      score = "softcap(cap, score)";
      notes_.emplace_back("softcap");
    }
    if (text_.has_alibi()) {
      score = fmt::format("alibi(slopes[head], {})", score);
      notes_.emplace_back("ALiBi");
    }
    base_["score"] = (text_.is_capped() ? "scalar cap: float; " : "") + score;
    base_["sinks"] = text_.has_sinks();
    if (text_.has_sinks()) notes_.emplace_back("sinks");
  }

  /// Where the configuration leaves open whether the layers are causal, it adds both kinds.
  void add_text(int head_size, int value_size) {
    Json base = base_;
    base["head_dim"] = padded(head_size);
    base["value_head_dim"] = padded(value_size == 0 ? head_size : value_size);
    notes_.push_back(value_size == 0 ? fmt::format("heads of {}", head_size)
                                     : fmt::format("heads of {} and {}", head_size, value_size));
    const bool is_decoder =
        text_.has({"num_key_value_heads", "is_decoder"}) ||
        whole_.is_built_as({"CausalLM", "LMHeadModel", "ConditionalGeneration"});
    const bool crosses = whole_.has({"is_encoder_decoder"});
    if (is_decoder ||
        !(whole_.is_built_as({"MaskedLM"}) || text_.has({"type_vocab_size", "patch_size"}))) {
      add_masked(base, "causal", {"causal", "causal && is_token[batch, kv]"},
                 {"causal && sequence[q] == sequence[kv]",
                  "causal && (is_token[batch, kv] && sequence[q] == sequence[kv])"},
                 true);
      notes_.emplace_back("causal");
      if (text_.slides()) {
        const auto with = [](const char* more) { return fmt::format("{}{}", kTracedWindow, more); };
        add_masked(base, kWindow, {with(""), with(" && is_token[batch, kv]")},
                   {with(" && sequence[q] == sequence[kv]"),
                    with(" && is_token[batch, kv] && sequence[q] == sequence[kv]")},
                   true);
        notes_.emplace_back("a sliding window");
      }
    }
    if (!is_decoder || crosses || text_.has({"use_bidirectional_attention"})) {
      add_masked(base, "true", {"true", "is_token[batch, kv]"}, {}, crosses);
      notes_.emplace_back("bidirectional");
    }
  }

  /// The last two lists are transformers' masks: of any batch, and of a row of several documents.
  void add_masked(const Json& base, std::string_view plain, const std::vector<std::string>& batched,
                  const std::vector<std::string>& documents, bool decodes) {
    const Json layouts = {"bshd", "thd"};
    Json both_passes = base;
    both_passes["passes"] = {"forward", "backward"};
    if (trains_ && text_.has({"attention_dropout", "attention_probs_dropout_prob", "attn_pdrop"}))
      both_passes["dropout"] = {0, 0.1};
    add(both_passes, {{"mask", plain}, {"layout", layouts}});
    add(both_passes, {{"mask", batched}});
    if (!documents.empty())
      add(both_passes, {{"mask", documents}, {"inputs", {{"sequence", {{"dtype", "int32"}}}}}});
    if (!decodes) return;
    add(with_cache(base), {{"mask", plain}, {"layout", layouts}, {"passes", "decode"}});
    add(base, {{"mask", batched}, {"passes", "decode"}});
  }

  /// MLA with its projections absorbed, as engines decode it.
  void add_latent(int rank) {
    add(with_cache(base_), {{"head_dim", rank + text_.size({"qk_rope_head_dim"})},
                            {"value_head_dim", rank},
                            {"values_in_keys", true},
                            {"causal", {false, true}},
                            {"layout", {"bshd", "thd"}},
                            {"passes", "decode"}});
    notes_.push_back(fmt::format("a latent cache of {}", rank));
  }

  void add_vision(const Layers& vision) {
    const int head_size = vision.head_size();
    if (head_size == 0) {
      notes_.emplace_back("vision layers of no given size, which are left out");
      return;
    }
    add({{"dtype", base_["dtype"]}}, {{"head_dim", padded(head_size)},
                                      {"layout", {"bshd", "thd"}},
                                      {"passes", {"forward", "backward"}}});
    notes_.push_back(fmt::format("vision heads of {}", head_size));
  }

  [[nodiscard]] Json with_cache(Json entry) const {
    if (types_.key_dtype) entry["key_dtype"] = name_of(*types_.key_dtype);
    return entry;
  }

  void add(Json entry, const Json& more) {
    entry.update(more);
    entries_.push_back(std::move(entry));
  }

  Layers whole_, text_;
  ModelTypes types_;
  bool trains_;
  Json base_ = Json::object();
  Json entries_ = Json::array();
  std::vector<std::string> notes_;
};

/// Python writes Infinity and NaN, which JSON lacks. No setting that is read here holds those
/// words.
std::optional<Json> parse_as_python(std::string text, const std::string& name) try {
  for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
    // Of the same length, so that the text need not move.
    for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at))
      text.replace(at, word.size(), fmt::format("{:{}}", 0, word.size()));
  }
  return parse_json(text, name);
} catch (const InvalidArgument&) {
  return std::nullopt;  // reading it as a manifest names the fault
}

}  // namespace

std::optional<Model> read_model(std::string_view text, const std::string& name,
                                const ModelTypes& types, const std::optional<PlanOptions>& passes) {
  const std::optional<Json> document = parse_as_python(std::string(text), name);
  if (!document || !document->is_object()) return std::nullopt;
  const Field root{*document, name};
  if (root.find("variants") || !root.find("model_type")) return std::nullopt;
  const PlanOptions wanted = passes.value_or(PlanOptions{.decode = true});
  const EntryWriter writer(root, types, wanted.backward);
  const std::string summary = writer.summary();
  return Model{read_manifest(Json{{"variants", writer.entries()}}.dump(),
                             fmt::format("{} ({})", name, summary), wanted),
               summary};
}

}  // namespace flashjit::detail
