"""Qwen3.5 and its successors: Qwen3-VL's encoder, and three Gated DeltaNet layers to each one of gated attention."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from vlmchat.families.checkpoint import Config
from vlmchat.families.layers import experts, gated_mlp, llama_attention, llama_decoder, offset_norm, rope_type
from vlmchat.families.qwen3_vl import INSTRUCT, THINKING, Qwen3Vl
from vlmchat.families.spec import Attention, Block, DecoderSpec, DeltaNet, Experts, Feature, Linear, Mlp, Norm


class Qwen35(Qwen3Vl):
    title = "Qwen3.5, 3.6, 3.8"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    features: tuple[Feature, ...] = (Feature.DELTA_NET, Feature.GATED_ATTENTION)
    text_defaults: ClassVar[Config] = {
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "mrope_section": (11, 11, 10),
        "max_position_embeddings": 32768,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }

    def recognised(self) -> bool:
        return self.text_config["hidden_act"] == "silu" and rope_type(self.text_config) in ("default", "mrope")

    @cached_property
    def _tower(self) -> Config:
        return super()._tower | {"deepstack_visual_indexes": ()}

    def generation_config(self, thinking: bool) -> Config:
        """The published files, where there are any, hold the settings for thinking."""
        own = self._published_generation
        if own and not own.get("do_sample"):
            return own
        if thinking:
            return INSTRUCT | THINKING | own
        return own | INSTRUCT if own.get("top_p") == THINKING["top_p"] else INSTRUCT | own

    def _norm(self, module: str) -> Norm:
        return offset_norm(self.checkpoint, module, self.text_config["rms_norm_eps"])

    def _attention(self, layer: str) -> Attention:
        """Each head's rows of `q_proj` are its query and then its gate."""
        checkpoint, module = self.checkpoint, f"{layer}.self_attn"
        plain = llama_attention(checkpoint, self.text_config, layer)
        both, k, v = plain.qkv.modules
        rows = np.arange(2 * plain.heads * plain.head_dim).reshape(plain.heads, 2, -1)
        q, gate = (checkpoint.select(f"{both}_{half}", both, rows[:, half].ravel()) for half in (0, 1))
        return replace(
            plain,
            norm=self._norm(plain.norm.module),
            qkv=Linear(q, k, v, gate),
            gated=True,
            q_norm=self._norm(f"{module}.q_norm"),
            k_norm=self._norm(f"{module}.k_norm"),
        )

    def _delta_net(self, layer: str) -> DeltaNet:
        text, module = self.text_config, f"{layer}.linear_attn"
        decay = self.checkpoint.derive(f"{module}.decay", f"{module}.A_log", lambda log: -np.exp(log))
        return DeltaNet(
            norm=self._norm(f"{layer}.input_layernorm"),
            qkvz=Linear(f"{module}.in_proj_qkv", f"{module}.in_proj_z"),
            ba=Linear(f"{module}.in_proj_b", f"{module}.in_proj_a"),
            conv=f"{module}.conv1d.weight",
            decay=f"{decay}.weight",
            dt_bias=f"{module}.dt_bias",
            head_norm=Norm(f"{module}.norm", "rms", text["rms_norm_eps"]),
            out=Linear(f"{module}.out_proj"),
            key_heads=text["linear_num_key_heads"],
            value_heads=text["linear_num_value_heads"],
            key_dim=text["linear_key_head_dim"],
            value_dim=text["linear_value_head_dim"],
            taps=self.checkpoint.shape(f"{module}.conv1d.weight")[-1],
        )

    def _ffn(self, module: str, norm: Norm) -> Mlp | Experts:
        return gated_mlp(self.checkpoint, module, norm, "silu")

    def _block(self, _index: int, layer: str) -> Block:
        mixer = self._delta_net if f"{layer}.linear_attn.A_log" in self.checkpoint else self._attention
        return Block(mixer(layer), self._ffn(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm")))

    @cached_property
    def decoder(self) -> DecoderSpec:
        spec = llama_decoder(self.checkpoint, self.text_config, self._block)
        return replace(spec, last_norm=self._norm(spec.last_norm.module))


class Qwen35Moe(Qwen35):
    title = "Qwen3.5, 3.6 MoE"
    model_types = ("qwen3_5_moe",)
    features = (*Qwen35.features, Feature.EXPERTS)
    text_defaults: ClassVar[Config] = Qwen35.text_defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 8,
    }

    def _ffn(self, module: str, norm: Norm) -> Experts:
        top_k = self.text_config["num_experts_per_tok"]
        return replace(
            experts(self.checkpoint, f"{module}.experts", f"{module}.gate", norm, top_k, "silu"),
            shared=gated_mlp(self.checkpoint, f"{module}.shared_expert", norm, "silu"),
            shared_gate=Linear(f"{module}.shared_expert_gate"),
        )
