"""A spec run as its docstrings say, in numpy and with no cache. It tells a family's faults from a back end's."""

from math import erf

import numpy as np

from vlmchat.families.spec import Affine, Attention, DeltaNet, Experts, Linear, Merge, Mlp, Norm, Pool


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "gelu_tanh": lambda x: x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)),
    "gelu": lambda x: x * (1 + np.vectorize(erf, "f")(x / 2**0.5)) / 2,
}


def rope(x, cos, sin):
    """Of `[tokens, heads, head_dim]`."""
    first, second, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], -1)
    cos, sin = cos[:, None], sin[:, None]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


class Interpreter:
    def __init__(self, family):
        self.family, self.checkpoint, self.tensor = family, family.checkpoint, family.checkpoint.tensor

    def linear(self, x, linear, scale=None):
        parts, free = [], [(-np.inf, np.inf) * 2] * len(linear.modules)
        for module, clamp in zip(linear.modules, self.checkpoint.clamps(linear) or free, strict=True):
            weight, bias = self.checkpoint.linear(Linear(module))
            parts.append((x.clip(*clamp[:2]) @ weight.T + (0 if bias is None else bias)).clip(*clamp[2:]))
        return np.hstack(parts) * (self.tensor(scale) if scale else 1)

    def norm(self, x, norm):
        if norm is None:
            return x
        gain = self.tensor(f"{norm.module}.weight")
        spans = x.reshape(-1, len(gain))
        spans = spans - spans.mean(1, keepdims=True) * (norm.kind == "layer")
        spans = spans / np.sqrt((spans**2).mean(1, keepdims=True) + norm.eps) * gain
        return (spans + self.tensor(f"{norm.module}.bias") if norm.kind == "layer" else spans).reshape(x.shape)

    def attention(self, x, layer, tables, seen, caches):
        """It appends its keys and values to `caches`."""
        own = layer.kv_heads * (layer.kv_source is None)
        heads = self.linear(self.norm(x, layer.norm), layer.qkv).reshape(len(x), -1, layer.head_dim)
        q, k, v, gate = np.split(heads, np.cumsum([layer.heads, own, own]), 1)
        q, k, v = self.norm(q, layer.q_norm), self.norm(k, layer.k_norm), self.norm(v, layer.v_norm)
        if layer.rotary_dim:
            assert layer.rotary_dim == 2 * tables[0].shape[1]
            q, k = rope(q, *tables), rope(k, *tables)
        caches.append((k, v) if own else caches[layer.kv_source])
        k, v = (np.repeat(each, layer.heads // layer.kv_heads, 1).transpose(1, 0, 2) for each in caches[-1])
        scores = q.transpose(1, 0, 2) / layer.head_dim**0.5 @ k.transpose(0, 2, 1)
        mixed = (softmax(scores if seen is None else np.where(seen, scores, -np.inf)) @ v).transpose(1, 0, 2)
        mixed = mixed * sigmoid(gate) if layer.gated else mixed
        return self.norm(self.linear(mixed.reshape(len(x), -1), layer.out, layer.out_scale), layer.out_norm)

    def delta_net(self, x, layer):
        h, kernel = self.norm(x, layer.norm), self.tensor(layer.conv)[:, 0]
        qkv, z = np.split(self.linear(h, layer.qkvz), [len(kernel)], 1)
        b, a = np.split(self.linear(h, layer.ba), 2, 1)
        padded = np.pad(qkv, ((layer.taps - 1, 0), (0, 0)))
        qkv = ACTIVATIONS["silu"](sum(padded[tap : tap + len(x)] * kernel[:, tap] for tap in range(layer.taps)))
        qk, v = np.split(qkv, [2 * layer.key_heads * layer.key_dim], 1)
        qk, v = qk.reshape(len(x), 2, layer.key_heads, -1), v.reshape(len(x), layer.value_heads, -1)
        qk = np.repeat(qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6), layer.value_heads // layer.key_heads, 2)
        decay = np.exp(self.tensor(layer.decay) * np.logaddexp(0, a + self.tensor(layer.dt_bias)))
        state, y = np.zeros((layer.value_heads, layer.key_dim, layer.value_dim), np.float32), np.empty_like(v)
        for t, (q, k) in enumerate(qk):
            state *= decay[t, :, None, None]
            state += k[..., None] * (sigmoid(b[t, :, None, None]) * (v[t, :, None] - k[:, None] @ state))
            y[t] = (q[:, None] @ state)[:, 0] / layer.key_dim**0.5
        return self.linear(self.norm(y, layer.head_norm).reshape(len(x), -1) * ACTIVATIONS["silu"](z), layer.out)

    def mlp(self, x, layer):
        gate, *value = np.split(self.linear(self.norm(x, layer.norm), layer.up), 1 + layer.gated, 1)
        middle = ACTIVATIONS[layer.activation](gate) * (value[0] if layer.gated else 1)
        return self.norm(self.linear(middle, layer.down, layer.out_scale), layer.out_norm)

    def experts(self, x, layer):
        h, scores = self.norm(x, layer.norm), self.linear(self.norm(x, layer.router_norm), layer.router)
        shares = softmax(np.where(scores >= np.sort(scores)[:, -layer.top_k, None], scores, -np.inf))
        shares *= self.tensor(layer.expert_scale) if layer.expert_scale else 1
        gate, value = self.linear(h, layer.up).reshape(len(x), 2, layer.count, layer.middle).transpose(1, 2, 0, 3)
        down = self.checkpoint.linear(layer.down)[0].reshape(layer.count, -1, layer.middle).transpose(0, 2, 1)
        routed = (ACTIVATIONS[layer.activation](gate) * value * shares.T[..., None] @ down).sum(0)
        shared = self.mlp(x, layer.shared) if layer.shared else 0
        shared = shared * sigmoid(self.linear(h, layer.shared_gate)) if layer.shared_gate else shared
        return self.norm(self.norm(routed, layer.routed_norm) + shared, layer.out_norm)

    def project(self, x, steps):
        for step in steps:
            match step:
                case Linear():
                    x = self.linear(x, step)
                case Norm():
                    x = self.norm(x, step)
                case Merge(rows):
                    x = x.reshape(len(x) // rows, -1)
                case Pool(rows):
                    x = x.reshape(-1, rows, x.shape[1]).mean(1)
                case Affine(module):
                    x = x * self.tensor(f"{module}.weight") + self.tensor(f"{module}.bias")
                case _:
                    x = ACTIVATIONS[step](x)
        return x

    def encode(self, view):
        spec, patches, outputs = self.family.vision, self.family.patches(*view.size), []
        assert patches.windows is None, "not needed so far"
        table = self.tensor(spec.position_table).reshape(-1, spec.width)
        x = self.linear(patches.cut(self.family.tile(view)), spec.patch_embedding)
        x = x + (table[patches.table_rows] * patches.table_weights[..., None]).sum(0)
        if spec.class_token:
            x = np.vstack([self.tensor(spec.class_token).ravel() + table[0], x])
        x = self.norm(x, spec.first_norm) if spec.first_norm else x
        tables = spec.rotary and (np.cos(patches.angles), np.sin(patches.angles))
        for block in spec.blocks:
            x = x + self.attention(x, block.mixer, tables, None, [])
            x = x + self.mlp(x, block.ffn)
            outputs.append(x[bool(spec.class_token) :])
        return np.stack([self.project(outputs[index], steps) for index, steps in ((-1, spec.projector), *spec.taps)])

    def logits(self, prompt):
        """After each token."""
        spec, tokens, caches = self.family.decoder, np.arange(len(prompt)), []
        inputs = np.zeros((1 + len(self.family.vision.taps), len(prompt), spec.width), np.float32)
        inputs[0] = self.checkpoint.rows(spec.embedding, prompt.ids)
        for slot in prompt.slots:
            views = self.family.views(slot.picture, slot.layout)
            inputs[:, slot.indices] = np.concatenate([self.encode(view) for view in views], 1)
        x, *taps = inputs
        if own := spec.per_layer:
            slices = self.checkpoint.rows(own.table, prompt.ids) + self.norm(self.linear(x, own.projection), own.norm)
        for index, block in enumerate(spec.blocks):
            match mixer := block.mixer:
                case Attention(sliding_window=window):
                    until = prompt.attend_until(0, len(prompt)) if mixer.bidirectional else tokens
                    seen = (tokens <= until[:, None]) & (tokens > tokens[:, None] - (window or len(prompt)))
                    tables = prompt.rotary_tables(0, len(prompt), sliding=bool(window))
                    x = x + self.attention(x, mixer, tables, seen, caches)
                case DeltaNet():
                    x = x + self.delta_net(x, mixer)
                    caches.append(None)
            x = x + {Mlp: self.mlp, Experts: self.experts}[type(block.ffn)](x, block.ffn)
            if own := block.per_layer:
                gate = ACTIVATIONS[own.activation](self.linear(x, own.gate))
                x = x + self.norm(
                    self.linear(gate * np.split(slices, len(spec.blocks), 1)[index], own.out), own.out_norm
                )
            x = x * self.tensor(block.scale) if block.scale else x
            x = x + taps[index] if index < len(taps) else x
        logits = self.linear(self.norm(x, spec.last_norm), spec.head)
        return spec.soft_cap * np.tanh(logits / spec.soft_cap) if spec.soft_cap else logits
