"""A Hugging Face config as a `Model`, read without transformers."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opscope.comm.families import FAMILIES, Family, Switch
from opscope.comm.model import MAX_EXPERTS, MAX_LAYERS, Experts, Latent, Model
from opscope.errors import InputError
from opscope.inputs.document import read_document
from opscope.inputs.hub_files import hub_file

_OTHER_NAMES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "num_layers", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
}
_LIMITS = {"num_hidden_layers": MAX_LAYERS, "num_experts": MAX_EXPERTS}
# Signs of layers that are not attention and an MLP, or not a decoder's alone.
_FOREIGN = ("mamba", "ssm_", "state_size", "linear_conv", "conv_L_cache", "encoder_", "type_vocab")
_BY_FLAGS = "describe it with --num_layers, --hidden_size and the like instead"


def model_from_config(typed: str, notify: Callable[[str], None]) -> Model:
    """`typed` is a config file, a folder with one, or a model's id."""
    file, values = _read(typed)
    if not isinstance(values, dict):
        raise InputError(f"{file}: not a model's config, which is one JSON object")
    if "hidden_size" not in values and isinstance(values.get("text_config"), dict):
        notify(f"{typed}: only the language model (text_config) is counted")
        outer = {k: v for k, v in values.items() if k == "tie_word_embeddings"}
        values = outer | values["text_config"]
    name = (file.parent.name or "model") if typed.endswith("config.json") else typed
    return _Config(values, str(file), notify).model(Path(name).name.removesuffix(".json"))


def _local_file(typed: str) -> Path | None:
    path = Path(typed).expanduser()
    try:
        if path.exists():
            return path / "config.json" if path.is_dir() else path
    except OSError as error:
        raise InputError(f"--hf-config: {typed} cannot be read ({error.strerror})") from error
    if path.suffix == ".json" or typed.startswith(("/", ".", "~")) or typed.count("/") > 1:
        raise InputError(f"--hf-config: {typed} does not exist; check the path")
    return None


def _read(typed: str) -> tuple[Path, Any]:
    if file := _local_file(typed):
        return file, read_document(file).value
    file = hub_file(typed, "config.json")
    try:
        # The user cannot mend the Hub's file, so a key given twice counts as in transformers.
        return file, json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return file, read_document(file).value


class _Config:
    def __init__(
        self, values: Mapping[str, Any], place: str, notify: Callable[[str], None]
    ) -> None:
        self._values, self._place = values, place
        self._family_name = self._choose_family(notify)
        self._family: Family = FAMILIES[self._family_name]
        for key, value in self._family.uncountable.items():
            if values.get(key) is value:
                raise self._uncountable(f'"{key}": {json.dumps(value)}')

    def _choose_family(self, notify: Callable[[str], None]) -> str:
        values, kind = self._values, str(self._values.get("model_type"))
        if kind == "falcon" and not values.get("parallel_attn", True):
            return "falcon/serial"
        if kind == "falcon":
            norms = values.get("num_ln_in_parallel_attn") or 1 + self._is(
                "new_decoder_architecture"
            )
            return "falcon/two_norms" if norms == 2 else kind
        if kind in FAMILIES and kind != "megatron":
            return kind
        is_foreign = values.get("is_encoder_decoder") or any(k.startswith(_FOREIGN) for k in values)
        if is_foreign or not {"intermediate_size", "num_attention_heads"} <= values.keys():
            raise self._uncountable(f'"model_type": "{kind}"')
        if not {"rms_norm_eps", "num_key_value_heads"} & values.keys() and "model_type" in values:
            raise self._uncountable(f'"model_type": "{kind}"')
        notify(
            f'{self._place}: "model_type": "{kind}" is not known, so its layers are taken to be '
            "like Llama's; the parameter count may be off"
        )
        return "llama"

    def _uncountable(self, setting: str) -> InputError:
        return InputError(f"{self._place}: cannot count a model with {setting}; {_BY_FLAGS}")

    def _is(self, key: str, default: bool = False) -> bool:
        value = self._values.get(key, default)
        if value not in (True, False, None):
            raise InputError(f'{self._place}: "{key}" is {json.dumps(value)}; use true or false')
        return bool(value)

    def _holds(self, switch: Switch) -> bool:
        return switch if isinstance(switch, bool) else self._is(*switch)

    def _size(self, key: str, default: int | None = None) -> int:
        """A default of 0 makes the key optional, and lets it be 0."""
        names = [name for name in (key, *_OTHER_NAMES.get(key, ())) if name in self._values]
        given = (self._values[name] for name in names if self._values[name] is not None)
        value = next(given, None if names else self._family.defaults.get(key))
        if value is None and default is None:
            raise InputError(f'{self._place}: "{key}" is missing; add it, or {_BY_FLAGS}')
        if value is None:
            return default or 0
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 100:
            value = int(value)
        least, most = 0 if default == 0 else 1, _LIMITS.get(key, 1 << 40)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise InputError(
                f'{self._place}: "{names[0]}" is {json.dumps(value)[:60]}; '
                f"give a whole number from {least} to {most}"
            )
        return int(value)

    def model(self, name: str) -> Model:
        family = self._family
        hidden, heads = self._size("hidden_size"), self._size("num_attention_heads")
        layers = self._size("num_hidden_layers")
        if self._size("word_embed_proj_dim", hidden) != hidden:
            raise self._uncountable('a "word_embed_proj_dim" other than its hidden size')
        gated, latent = self._holds(family.gated), self._latent()
        head_dim = self._size("head_dim", max(1, hidden // heads))
        window = self._size("sliding_window", 0) if self._is("use_sliding_window", True) else 0
        return Model(
            name=name,
            family=self._family_name,
            layers=layers,
            hidden_size=hidden,
            heads=heads,
            kv_heads=heads if latent else self._kv_heads(heads),
            head_dim=self._size("qk_nope_head_dim", 128) + latent.rope_dim if latent else head_dim,
            ffn_size=self._size("intermediate_size", None if gated else 4 * hidden),
            vocab_size=self._size("vocab_size"),
            gated=gated,
            tied=self._holds(family.tied),
            positions=self._size("max_position_embeddings", 1024) if family.positions else 0,
            qkv_bias=self._holds(family.qkv_bias),
            out_bias=self._holds(family.out_bias),
            mlp_bias=self._holds(family.mlp_bias),
            norm_bias=self._holds(family.norm_bias),
            qk_norm=family.qk_norm_span if self._holds(family.qk_norm) else None,
            buffer_size=self._buffer_size(latent.rope_dim if latent else head_dim),
            window=window,
            window_layers=self._window_layers(layers) if window else (),
            experts=self._experts(layers),
            latent=latent,
        )

    def _buffer_size(self, head_dim: int) -> int:
        """transformers keeps a frequency for each pair of rotated features, and a copy of them."""
        nested = self._values.get("rope_parameters")
        settings = {**self._values, **(nested if isinstance(nested, dict) else {})}
        share = settings.get("partial_rotary_factor", settings.get("rotary_pct"))
        if not isinstance(share, int | float) or not 0 < share <= 1:
            share = 1
        tables = 0 if self._family.positions else self._family.rotary_tables
        return tables * 2 * -(-int(head_dim * share) // 2)

    def _kv_heads(self, heads: int) -> int:
        if not self._family_name.startswith(("falcon", "gpt_bigcode")):
            return self._size("num_key_value_heads", heads)
        if self._is("new_decoder_architecture"):
            return self._size("num_kv_heads", heads)
        return 1 if self._is("multi_query", True) else heads

    def _window_layers(self, layers: int) -> tuple[int, ...]:
        if isinstance(kinds := self._values.get("layer_types"), list):
            return tuple(n for n, kind in enumerate(kinds) if kind == "sliding_attention")
        # Every so many layers, one sees the whole sequence.
        usual = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6}.get(self._family_name, layers + 1)
        period = self._size("sliding_window_pattern", usual)
        first = self._size("max_window_layers", 0)
        return tuple(n for n in range(first, layers) if (n + 1) % period)

    def _latent(self) -> Latent | None:
        if not self._size("kv_lora_rank", 0):
            return None
        return Latent(
            self._size("q_lora_rank", 0),
            self._size("kv_lora_rank"),
            self._size("qk_rope_head_dim", 64),
            self._size("v_head_dim", 128),
        )

    def _experts(self, layers: int) -> Experts | None:
        if not self._size("num_experts", 0):
            return None
        width = self._size("moe_intermediate_size", 0) or self._size("intermediate_size")
        shared = self._size("shared_expert_intermediate_size", 0)
        first, period = self._size("first_k_dense_replace", 0), self._size("decoder_sparse_step", 1)
        listed = self._values.get("mlp_only_layers")
        plain = listed if isinstance(listed, list) else []
        return Experts(
            self._size("num_experts"),
            self._size("num_experts_per_tok"),
            width,
            shared or width * self._size("n_shared_experts", 0),
            tuple(n for n in range(layers) if n < first or (n + 1) % period or n in plain),
        )
