#include "runtime/manifest/model.hpp"

#include <algorithm>
#include <bit>
#include <initializer_list>
#include <set>
#include <vector>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "support/dtype.hpp"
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

// transformers' lists become a table wherever masking is faster than gathering.
constexpr std::string_view kListedKey = "listed[batch, 0, q, kv]";
constexpr std::string_view kListedBlock = "listed[batch, head // group, q, kv // size]";
constexpr std::string_view kBlockScalars = "scalar group: int; scalar size: int; ";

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

  /// Of layers that do not have the others' size.
  [[nodiscard]] std::set<int> own_head_sizes() const {
    std::set<int> sizes{size({"global_head_dim"})};
    if (const auto layers = find({"per_layer_config"})) {
      for (const auto& layer : layers->members())
        sizes.insert(Layers(layer.second).size({"head_dim"}));
    }
    sizes.erase(0);
    sizes.erase(head_size());
    return sizes;
  }

  /// How many keys an entry of a query's list stands for. 0 if there are no lists.
  [[nodiscard]] int listed_size() const {
    if (has({"index_topk"}) && has({"kv_lora_rank"})) return 1;
    const std::optional<Field> sparse = find({"sparse_attention_config"});
    if (has({"layer_types"}) ? !has_layer("minimax_m3_sparse") : !sparse) return 0;
    const int older = sparse ? Layers(*sparse).size({"sparse_block_size"}) : 0;
    return older == 0 ? size({"index_block_size"}) : older;
  }

  [[nodiscard]] bool slides() const {
    if (has({"layer_types"})) return has_layer("sliding_attention");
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
  [[nodiscard]] bool has_layer(std::string_view wanted) const {
    return std::ranges::any_of(config_.require("layer_types").items(), [&](const Field& type) {
      return normalised(type.text("the type of a layer")) == wanted;
    });
  }
  [[nodiscard]] bool omits(const char* key) const { return !config_.value.contains(key); }

  Field config_;
  std::string family_;
};

/// Gives an entry the head sizes to which Python pads its own, in _calls/head_sizes.py.
void pad_heads(Json& entry, bool in_fp8) {
  const int multiple = in_fp8 ? 16 : 8;
  const auto rounded = [&](int size) { return (size + multiple - 1) / multiple * multiple; };
  const int of_keys = rounded(entry["head_dim"].get<int>());
  int of_values = rounded(entry.value("value_head_dim", of_keys));
  if (of_values > 256 && of_values < 512) of_values = of_values <= 384 && !in_fp8 ? 384 : 512;
  entry["head_dim"] = entry.contains("values_in_keys") ? std::max(of_keys, of_values) : of_keys;
  entry["value_head_dim"] = of_values;
}

/// One mask in the forms that calls give it.
struct Masks {
  std::string plain;                   ///< empty if only transformers has it
  std::vector<std::string> batched;    ///< transformers', for any batch
  std::vector<std::string> documents;  ///< transformers', for a row of several documents
};

constexpr std::string_view kIsToken = "is_token[batch, kv]";
constexpr std::string_view kSameDocument = "sequence[q] == sequence[kv]";

/// `joined` makes a whole mask of the terms that padding and documents add.
Masks masks_of(std::string_view plain, const auto& joined) {
  using Terms = std::vector<std::string_view>;
  return {std::string(plain),
          {joined(Terms{}), joined(Terms{kIsToken})},
          {joined(Terms{kSameDocument}), joined(Terms{kIsToken, kSameDocument})}};
}

Masks causal_masks() {
  return masks_of("causal", [](const auto& terms) -> std::string {
    return terms.empty() ? "causal" : fmt::format("causal && ({})", fmt::join(terms, " && "));
  });
}

Masks window_masks() {
  return masks_of(kWindow, [](auto terms) {
    terms.insert(terms.begin(), kTracedWindow);
    return fmt::format("{}", fmt::join(terms, " && "));
  });
}

Masks table_masks(bool of_blocks) {
  return masks_of("", [&](auto terms) {
    terms.push_back(of_blocks ? kListedBlock : kListedKey);
    return fmt::format("{}causal && ({})", of_blocks ? kBlockScalars : "",
                       fmt::join(terms, " && "));
  });
}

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
    for (const int own : text_.own_head_sizes()) add_text(own, 0);
    if (const int rank = text_.size({"kv_lora_rank"})) add_latent(rank);
    if (const int size = text_.listed_size())
      notes_.push_back(size == 1 ? "lists of keys" : fmt::format("lists of blocks of {}", size));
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
    base["head_dim"] = head_size;
    base["value_head_dim"] = value_size == 0 ? head_size : value_size;
    notes_.push_back(value_size == 0 ? fmt::format("heads of {}", head_size)
                                     : fmt::format("heads of {} and {}", head_size, value_size));
    const bool is_decoder =
        text_.has({"num_key_value_heads", "is_decoder"}) ||
        whole_.is_built_as({"CausalLM", "LMHeadModel", "ConditionalGeneration"});
    const bool crosses = whole_.has({"is_encoder_decoder"});
    if (is_decoder ||
        !(whole_.is_built_as({"MaskedLM"}) || text_.has({"type_vocab_size", "patch_size"}))) {
      add_masked(base, causal_masks(), true);
      add_listed(base);
      notes_.emplace_back("causal");
      if (text_.slides()) {
        add_masked(base, window_masks(), true);
        notes_.emplace_back("a sliding window");
      }
    }
    if (!is_decoder || crosses || text_.has({"use_bidirectional_attention"})) {
      add_masked(base, {"true", {"true", std::string(kIsToken)}, {}}, crosses);
      notes_.emplace_back("bidirectional");
    }
  }

  void add_masked(const Json& base, const Masks& masks, bool decodes) {
    const auto& [plain, batched, documents] = masks;
    const Json layouts = {"bshd", "thd"};
    Json both_passes = base;
    both_passes["passes"] = {"forward", "backward"};
    if (trains_ && text_.has({"attention_dropout", "attention_probs_dropout_prob", "attn_pdrop"}))
      both_passes["dropout"] = {0, 0.1};
    if (!plain.empty()) add(both_passes, {{"mask", plain}, {"layout", layouts}});
    add(both_passes, {{"mask", batched}});
    if (!documents.empty())
      add(both_passes, {{"mask", documents}, {"inputs", {{"sequence", {{"dtype", "int32"}}}}}});
    if (!decodes) return;
    if (!plain.empty())
      add(with_cache(base), {{"mask", plain}, {"layout", layouts}, {"passes", "decode"}});
    add(base, {{"mask", batched}, {"passes", "decode"}});
  }

  /// Nothing if the model's queries list no keys.
  void add_listed(Json base) {
    constexpr int kMostGathered = 128;
    const int size = text_.listed_size();
    if (size == 0) return;
    add_masked(base, table_masks(size > 1), true);
    if (size > kMostGathered || !std::has_single_bit(static_cast<unsigned>(size))) return;
    base["block_size"] = {1, size};
    add_masked(base, causal_masks(), true);
  }

  /// MLA with its projections absorbed, as engines decode it and as keep_latent runs it.
  void add_latent(int rank) {
    Json base = base_;
    base["head_dim"] = rank + text_.size({"qk_rope_head_dim"});
    base["value_head_dim"] = rank;
    base["values_in_keys"] = true;
    add(with_cache(base),
        {{"causal", {false, true}}, {"layout", {"bshd", "thd"}}, {"passes", "decode"}});
    add_listed(base);
    notes_.push_back(fmt::format("a latent cache of {}", rank));
  }

  void add_vision(const Layers& vision) {
    const int head_size = vision.head_size();
    if (head_size == 0) {
      notes_.emplace_back("vision layers of no given size, which are left out");
      return;
    }
    add({{"dtype", base_["dtype"]}}, {{"head_dim", head_size},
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
    pad_heads(entry, entry.contains("key_dtype") && types_.key_dtype && is_fp8(*types_.key_dtype));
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
