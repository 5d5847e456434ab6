// The functions that flashjit/flashjit.h declares.
#include <algorithm>
#include <array>
#include <exception>
#include <new>

#include "flashjit/log.hpp"
#include "generator/shape_class.hpp"
#include "runtime/api/plan_state.hpp"
#include "runtime/arguments/translate_rows.hpp"
#include "runtime/c/boundary.hpp"
#include "runtime/manifest/manifest.hpp"

namespace flashjit::detail::c {
namespace {

struct LastError {
  std::string storage;
  const char* text = "";
};

thread_local LastError last_error;

flashjit_status report(flashjit_status status, const char* message) noexcept {
  try {
    last_error.storage = message;
    last_error.text = last_error.storage.c_str();
  } catch (const std::exception&) {
    last_error.text = "out of host memory while reporting an error";
  }
  return status;
}

const PlanState& state_of(const flashjit_plan* plan) {
  return flashjit::detail::state_of(required(plan, "plan").plan);
}

template <class Given>
flashjit_status measure(const flashjit_plan* plan, const Given* given, std::size_t* bytes) {
  return guarded([&] {
    const PlanState& state = state_of(plan);
    const auto [arguments, lists] = to_call(given);
    required(bytes, "bytes") =
        state.executable->workspace_bytes(state.translator.translate(arguments, lists));
  });
}

template <class Given>
flashjit_status run(const flashjit_plan* plan, const Given* given, Workspace workspace,
                    Stream stream) {
  return guarded([&] {
    const PlanState& state = state_of(plan);
    const auto [arguments, lists] = to_call(given);
    state.run(arguments, lists, workspace, stream);
  });
}

}  // namespace

flashjit_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    return report(FLASHJIT_INVALID_ARGUMENT, error.what());
  } catch (const PlatformError& error) {
    return report(FLASHJIT_PLATFORM_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return report(FLASHJIT_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(FLASHJIT_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(FLASHJIT_INTERNAL_ERROR, "an exception of unknown type");
  }
}

}  // namespace flashjit::detail::c

namespace c = flashjit::detail::c;

const char* flashjit_last_error(void) { return c::last_error.text; }

flashjit_status flashjit_set_log(int32_t level, flashjit_log_callback callback, void* user) {
  return c::guarded([&] {
    if (level < FLASHJIT_LOG_OFF || level > FLASHJIT_LOG_DEBUG) {
      flashjit::detail::fail("level is {}; expected one of the FLASHJIT_LOG_ values", level);
    }
    const auto relay = [=](flashjit::LogLevel kind, const std::string& message) {
      callback(static_cast<int32_t>(kind), message.c_str(), user);
    };
    flashjit::set_log(static_cast<flashjit::LogLevel>(level),
                      callback != nullptr ? flashjit::LogCallback(relay) : nullptr);
  });
}

flashjit_status flashjit_engine_create(const flashjit_engine_options* options,
                                       flashjit_engine** engine) {
  return c::create(engine, "engine", [&] {
    const flashjit::Engine made(c::to_engine_options(options));
    return flashjit_engine{.engine = made, .device_name = made.device_name()};
  });
}

flashjit_status flashjit_engine_get_info(const flashjit_engine* engine,
                                         flashjit_engine_info* info) {
  return c::guarded([&] {
    const flashjit_engine& handle = c::required(engine, "engine");
    const flashjit::CacheStatistics statistics = handle.engine.cache_statistics();
    c::checked(info, "info");
    info->device = static_cast<std::int64_t>(handle.engine.device());
    info->device_name = handle.device_name.c_str();
    info->compiled = statistics.compiled;
    info->from_disk = statistics.from_disk;
    info->from_memory = statistics.from_memory;
  });
}

flashjit_status flashjit_engine_check_faults(const flashjit_engine* engine) {
  return c::guarded([&] { c::required(engine, "engine").engine.check_faults(); });
}

void flashjit_engine_destroy(flashjit_engine* engine) { delete engine; }

flashjit_status flashjit_variant_from_json(const char* json, flashjit_variant** variant) {
  return c::create(variant, "variant", [&] {
    const auto made = flashjit::Variant::from_json(&c::required(json, "json"));
    return flashjit_variant{.variant = made, .json = made.to_json()};
  });
}

flashjit_status flashjit_variant_to_json(const flashjit_variant* variant, const char** json) {
  return c::guarded(
      [&] { c::required(json, "json") = c::required(variant, "variant").json.c_str(); });
}

void flashjit_variant_destroy(flashjit_variant* variant) { delete variant; }

flashjit_status flashjit_plan_create(const flashjit_engine* engine, const flashjit_variant* variant,
                                     const flashjit_plan_options* options, flashjit_plan** plan) {
  return c::create(plan, "plan", [&] {
    const flashjit::Engine& planner = c::required(engine, "engine").engine;
    const flashjit::Variant& wanted = c::required(variant, "variant").variant;
    const flashjit_plan_options& given = c::checked(options, "options");
    return flashjit_plan{planner.plan(wanted, c::to_shape(given), c::to_plan_options(given))};
  });
}

flashjit_status flashjit_plan_from_json(const flashjit_engine* engine, const char* entry,
                                        const flashjit_shape* shape, const char** slots,
                                        flashjit_plan** plan) {
  const flashjit_status status = c::create(plan, "plan", [&] {
    const flashjit::Engine& planner = c::required(engine, "engine").engine;
    const auto request = flashjit::detail::parse_request(&c::required(entry, "entry"));
    return flashjit_plan{
        planner.plan(request.variant, c::to_shape(c::required(shape, "shape")), request.options),
        slots_text(request)};
  });
  if (slots != nullptr) *slots = status == FLASHJIT_OK ? (*plan)->slots.c_str() : nullptr;
  return status;
}

flashjit_status flashjit_shape_class(flashjit_shape* shape) {
  return c::guarded([&] {
    const flashjit::Shape given = c::to_shape(c::required(shape, "shape"));
    const auto [batch, heads, kv_heads, seq_q, seq_k] =
        flashjit::detail::shape_class(flashjit::detail::complete_shape(given));
    *shape = {batch, heads, kv_heads, seq_q, seq_k};
  });
}

flashjit_status flashjit_plan_workspace_bytes(const flashjit_plan* plan, size_t* bytes) {
  return c::guarded(
      [&] { c::required(bytes, "bytes") = c::required(plan, "plan").plan.workspace_bytes(); });
}

void flashjit_plan_destroy(flashjit_plan* plan) { delete plan; }

flashjit_status flashjit_forward_workspace_bytes(const flashjit_plan* plan,
                                                 const flashjit_forward_arguments* arguments,
                                                 size_t* bytes) {
  return c::measure(plan, arguments, bytes);
}

flashjit_status flashjit_backward_workspace_bytes(const flashjit_plan* plan,
                                                  const flashjit_backward_arguments* arguments,
                                                  size_t* bytes) {
  return c::measure(plan, arguments, bytes);
}

flashjit_status flashjit_decode_workspace_bytes(const flashjit_plan* plan,
                                                const flashjit_decode_arguments* arguments,
                                                size_t* bytes) {
  return c::measure(plan, arguments, bytes);
}

flashjit_status flashjit_forward(const flashjit_plan* plan,
                                 const flashjit_forward_arguments* arguments, void* workspace,
                                 size_t workspace_bytes, void* stream) {
  return c::run(plan, arguments, {workspace, workspace_bytes}, stream);
}

flashjit_status flashjit_backward(const flashjit_plan* plan,
                                  const flashjit_backward_arguments* arguments, void* workspace,
                                  size_t workspace_bytes, void* stream) {
  return c::run(plan, arguments, {workspace, workspace_bytes}, stream);
}

flashjit_status flashjit_decode(const flashjit_plan* plan,
                                const flashjit_decode_arguments* arguments, void* workspace,
                                size_t workspace_bytes, void* stream) {
  return c::run(plan, arguments, {workspace, workspace_bytes}, stream);
}

flashjit_status flashjit_prepare_mask(const flashjit_plan* plan,
                                      const flashjit_forward_arguments* arguments,
                                      flashjit_prepared_mask* prepared, void* stream) {
  return c::guarded([&] {
    auto& [data, bytes, key] = c::required(prepared, "prepared");
    const auto [given, lists] = c::to_call(arguments);
    key = c::state_of(plan).prepare_mask(given, lists, {data, bytes}, stream).key;
  });
}

flashjit_status flashjit_mask_bytes(const flashjit_plan* plan,
                                    const flashjit_forward_arguments* arguments, size_t* bytes) {
  return c::guarded([&] {
    const auto [given, lists] = c::to_call(arguments);
    c::required(bytes, "bytes") = c::state_of(plan).mask_bytes(given, lists);
  });
}

flashjit_status flashjit_check_cache(const flashjit_plan* plan,
                                     const flashjit_decode_arguments* arguments, void* stream) {
  return c::guarded(
      [&] { c::required(plan, "plan").plan.check_cache(c::to_arguments(arguments), stream); });
}

flashjit_status flashjit_append(const flashjit_engine* engine,
                                const flashjit_append_arguments* arguments, void* stream) {
  return c::guarded(
      [&] { c::required(engine, "engine").engine.append(c::to_append(arguments), stream); });
}

flashjit_status flashjit_merge(const flashjit_engine* engine,
                               const flashjit_merge_arguments* arguments, void* stream) {
  return c::guarded([&] {
    const auto& device = flashjit::detail::device_of(c::required(engine, "engine").engine);
    const flashjit_merge_arguments given = c::checked(arguments, "arguments");
    flashjit::detail::check_part_count(given.num_parts);
    std::array<flashjit::Partial, fj::kMaxMergeParts> parts;
    std::ranges::transform(c::array_of(given.parts, given.num_parts, "parts"), parts.begin(),
                           c::to_partial);
    flashjit::detail::merge(*device, c::to_merge(given), {parts.data(), given.num_parts}, stream);
  });
}
