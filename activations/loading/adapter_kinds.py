"""Which peft adapters can be run. Texts share rows and prefixes here, so an adapter must treat every token alike."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from vestige.activations.loading.faults import UnfitModel

# Each changes what a layer computes from one token's state, and reads nothing else.
_TOKENWISE = frozenset(
    {"LORA", "ADALORA", "ADAMSS", "BEFT", "BOFT", "BONE", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA"}
    | {"GRALORA", "HIRA", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "MISS", "OFT", "OSF", "PACA", "PEANUT", "PSOFT"}
    | {"PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA"}
    | {"VERA", "WAVEFT"}
)
_VIRTUAL = "adds virtual tokens (a soft prompt), which shift every position"
_OTHERS = {
    "PROMPT_TUNING": f"prompt tuning, which {_VIRTUAL}",
    "MULTITASK_PROMPT_TUNING": f"multitask prompt tuning, which {_VIRTUAL}",
    "P_TUNING": f"P-tuning, which {_VIRTUAL}",
    "PREFIX_TUNING": f"prefix tuning, which {_VIRTUAL}",
    "CPT": f"context-aware prompt tuning, which {_VIRTUAL}",
    "CARTRIDGE": f"a cartridge, which {_VIRTUAL}",
    "ADAPTION_PROMPT": "an adaption prompt, whose virtual tokens are attended to by position",
    "POLY": "Poly, which needs a task for each row",
    "XLORA": "X-LoRA, which weighs its experts in a pass of its own over each row",
    "LILY": "Lily, which weighs its experts by all the tokens of a batch",
    "SHADOW": "ShadowPEFT, which runs a second network with its own cache over each row",
}
_OPTIONS = {
    "alora_invocation_tokens": "activated LoRA (aLoRA), which acts only from its invocation tokens on",
    "sample_at_inference": "PVeRA with sample_at_inference, which draws other weights for each token",
}
_BY_ROW = {"adapter_names", "alora_offsets", "task_ids"}


def check_settings(settings: Mapping[str, Any], name: str) -> None:
    """Refuse an adapter by its peft config. A kind that peft adds later is refused until it is known to be safe."""
    kind = getattr(settings.get("peft_type"), "value", settings.get("peft_type"))
    for option, uses in _OPTIONS.items():
        if settings.get(option):
            _refuse(name, f"{uses} (peft_type {kind})")
    if kind not in _TOKENWISE:
        uses = _OTHERS.get(str(kind), "a kind of adapter that is not known to treat every token alike")
        _refuse(name, f"{uses} (peft_type {kind})")


def check_module(module: nn.Module, name: str) -> None:
    """Refuse a loaded model that holds such an adapter, even an idle one, since that can be switched on at any time."""
    for part in module.modules():
        for settings in _peft_configs(part):
            check_settings(vars(settings), name)
        package = type(part).__module__.removeprefix("peft.tuners.").partition(".")[0].upper()
        if package in _OTHERS and type(part).__module__.startswith("peft."):
            check_settings({"peft_type": package}, name)
        calls = (vars(part).get("forward"), *part._forward_pre_hooks.values())
        if any(isinstance(call, partial) and _BY_ROW & call.keywords.keys() for call in calls):
            _refuse(name, "a mixed batch, with an adapter chosen for each row (adapter_names)")


def _peft_configs(part: nn.Module) -> list[Any]:
    """Those that the module holds itself, and not those of a module that it passes its attributes on to."""
    if "peft_config" not in vars(part) and not hasattr(type(part), "peft_config"):
        return []
    configs = getattr(part, "peft_config", None)
    return list(configs.values()) if isinstance(configs, Mapping) else []


def _refuse(name: str, uses: str) -> None:
    raise UnfitModel(
        f"{name} uses {uses}. Vestige packs several texts into a row, so it runs only adapters that treat every token "
        "alike, such as LoRA"
    )
