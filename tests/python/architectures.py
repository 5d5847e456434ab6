"""Builds any architecture of transformers, tiny and random, and compares it with eager attention.

As a program it does so for all of them, or for those that are named, and fails unless each agrees
or is refused by name.
"""

import collections
import copy
import math
import signal
import sys
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

import flashjit
from tiny_models import inputs_of, model_class, settings_of

NAME = flashjit.huggingface.register()
TOLERANCE, MOST_PARAMETERS, MOST_SECONDS = 1e-4, 40_000_000, 60


class _TooSlow(BaseException):
    """Passes the handlers that try the next configuration."""


def build(family: str, settings: dict[str, Any], implementation: str) -> Any:
    config = transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(settings))
    torch.manual_seed(0)
    model = model_class(family)._from_config(
        config, attn_implementation=implementation, experts_implementation="eager"
    )
    with torch.no_grad():  # so that attention is far from uniform, and no gate is shut
        for parameter in model.parameters():
            if parameter.is_meta or not parameter.is_floating_point():
                continue
            if parameter.ndim == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            elif not parameter.any():
                parameter.normal_(std=0.1)
    return model.float().eval()


def _results(model: Any, inputs: dict[str, Any], generating: bool) -> list[Tensor]:
    """Padding tokens are left out: one that sees no key has no defined output."""
    torch.manual_seed(2)
    if generating:
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return list(model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, **options).logits)
    output = model(**inputs)
    values = output.values() if isinstance(output, dict) else output
    values = [output] if isinstance(output, Tensor) else values
    found = [x for x in values if isinstance(x, Tensor) and x.is_floating_point()]
    used = inputs.get("attention_mask")
    return [x if used is None or x.shape[:2] != used.shape else x[used.bool()] for x in found]


Trial = tuple[dict[str, Any], bool, list[Tensor]]  # inputs, whether to generate, eager's results


def _trials(eager: Any, device: str) -> list[Trial]:
    """A padded batch, the same without its mask, and generation."""
    trials, failures = [], []

    def works(inputs: dict[str, Tensor], generating: bool = False) -> bool:
        inputs = {name: x.to(device) for name, x in inputs.items()}
        try:
            results = _results(eager, inputs, generating)
            if not results or any(x.isnan().any() for x in results):
                raise ArithmeticError("it gives no numbers")
        except Exception as error:
            failures.append(error)
            return False
        trials.append((inputs, generating, results))
        return True

    inputs = next(filter(works, inputs_of(eager, left=False)), None)
    if inputs is None:
        raise failures[-1] if failures else LookupError("its inputs are not known")
    if inputs.pop("attention_mask", None) is not None:
        works(inputs)
    if eager.can_generate():
        any(works(x, generating=True) for x in inputs_of(eager, left=True))
    return trials


def _with_eager_attention(family: str, device: str) -> tuple[dict[str, Any], list[Trial]]:
    failures = []
    for settings in settings_of(family):
        try:
            with torch.device("meta"):
                count = build(family, settings, "eager").num_parameters()
            if count > MOST_PARAMETERS:
                raise MemoryError(f"it still has {count} parameters")
            return settings, _trials(build(family, settings, "eager").to(device), device)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The greatest, as a share of its tensor's greatest finite element."""
    shares = [0.0]
    for x, y in zip(actual, expected, strict=True):
        if not torch.equal(x, y):
            error = torch.where(x == y, 0, x - y).abs().nan_to_num(math.inf).max()
            shares.append(float(error / y.nan_to_num(0, 0, 0).abs().max()))
    return max(shares)


def _judged(family: str, settings: dict[str, Any], trial: Trial, actual: list[Tensor]) -> str:
    """Where the results differ, eager attention may be no judge."""
    inputs, generating, expected = trial
    if _difference(actual, expected) <= TOLERANCE:
        return "agrees"
    nudged = build(family, settings, "eager").to(expected[0].device)
    for parameter in nudged.parameters():
        parameter.mul_(1 + 1e-7 * torch.randn_like(parameter))
    if _difference(_results(nudged, inputs, generating), expected) > TOLERANCE:
        return "unstable"
    # Given no mask at all, eager attention ignores that a layer is causal.
    if "attention_mask" not in inputs and nudged._supports_sdpa:
        sdpa = build(family, settings, "sdpa").to(expected[0].device)
        if _difference(actual, _results(sdpa, inputs, generating)) <= TOLERANCE:
            return "agrees with SDPA"
    raise AssertionError(f"it is off by {_difference(actual, expected):.2g} for {list(inputs)}")


@torch.no_grad()
def compare(family: str, device: str = "cpu") -> tuple[str, str]:
    """A verdict and its reason. "not built" means that eager attention itself could not be run."""
    try:
        if model_class(family) is None:
            return "no model", "it configures a part of another"
        settings, trials = _with_eager_attention(family, device)
    except (Exception, _TooSlow) as error:
        return "not built", _summary(error)
    calls, attend = [], transformers.AttentionInterface()[NAME]

    def counted(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        return attend(*args, **kwargs)

    transformers.AttentionInterface.register(NAME, counted)
    try:
        ours = build(family, settings, NAME).to(device)
        verdicts = {_judged(family, settings, x, _results(ours, *x[:2])) for x in trials}
    except flashjit.InvalidArgument as error:
        return "refused", _summary(error)
    except (Exception, _TooSlow) as error:
        return "FAILED", _summary(error)
    finally:
        transformers.AttentionInterface.register(NAME, attend)
    verdict = max(verdicts - {"agrees"}, default="agrees" if calls else "agrees without flashjit")
    return verdict, "generates" * trials[-1][1]


def _give_up(*_: Any) -> None:
    raise _TooSlow


def main(families: list[str]) -> int:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, _give_up)
    counts: collections.Counter[str] = collections.Counter()
    for family in families or sorted(transformers.CONFIG_MAPPING.keys()):
        signal.alarm(MOST_SECONDS)
        verdict, reason = compare(family)
        signal.alarm(0)
        counts[verdict] += 1
        print(f"{family:36} {verdict:24} {reason}", flush=True)
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common()))
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
