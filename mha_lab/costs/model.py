"""The sizes of a decoder-only transformer."""

from dataclasses import dataclass, fields

from mha_lab import _checks


@dataclass(frozen=True, kw_only=True)
class Model:
    """The sizes that a decoder-only transformer's costs depend on.

    The first five are enough for the cache. Parameters and FLOPs also need `d_ff`
    and `vocab_size`. To ask "what if", use `dataclasses.replace`.

    Attributes:
        num_layers: The number of transformer blocks, each attention and then an MLP.
        d_model: The model dimension.
        num_heads: The number of query heads `H`.
        num_kv_heads: The number of KV heads `H_kv`.
        d_h: The head dimension. With latent attention, its part without RoPE.
        d_v: The value dimension, if it is not `d_h`.
        d_ff: The hidden dimension of an MLP that is not made of experts.
        vocab_size: The number of rows in the embedding table.
        gated: An MLP has three matrices, as with SwiGLU, rather than two.
        tied: The embedding table is also the output matrix.
        learned_positions: The rows in a table of learned positions.
        vector_parameters: All the biases and norm gains outside the experts.
        max_context: The context length that its config declares. Not enforced.
        window: A query sees itself and the `window - 1` tokens before it.
        global_layers: How many layers ignore the window and see every token.
        global_kv_dim: `H_kv · d_h` in those layers, if it differs from the others'.
        uncached_layers: How many layers add nothing to the KV cache. They use linear
            attention, Mamba or a convolution, or read an earlier layer's cache.
        state: The numbers in one sequence's recurrent states, over all layers.
        conv_state: The inputs that their short convolutions hold, likewise.
        other_weights: The weights of the uncached layers' attention, and of any gates.
        index_dim: With sparse attention, the numbers that one token adds to the
            indexers' keys, over all layers.
        kv_latent: With latent attention (MLA), the cached latent's dimension.
        q_latent: The dimension of MLA's query latent, if it has one.
        d_rope: The dimension of MLA's RoPE key, which all heads share.
        num_experts: The routed experts in a mixture-of-experts layer.
        active_experts: How many of them each token visits.
        d_expert: A routed expert's hidden dimension.
        d_shared: The total hidden dimension of the experts that every token visits.
        expert_bias: The routed experts have biases.
        dense_layers: How many layers have a plain MLP in place of experts.
        family: The `model_type` of the config that it was read from.
    """

    num_layers: int
    d_model: int
    num_heads: int
    num_kv_heads: int
    d_h: int
    d_v: int | None = None

    d_ff: int | None = None
    vocab_size: int | None = None
    gated: bool = True
    tied: bool = False
    learned_positions: int = 0
    vector_parameters: int = 0
    max_context: int | None = None

    window: int | None = None
    global_layers: int = 0
    global_kv_dim: int | None = None

    uncached_layers: int = 0
    state: int = 0
    conv_state: int = 0
    other_weights: int = 0
    index_dim: int = 0

    kv_latent: int | None = None
    q_latent: int | None = None
    d_rope: int = 0

    num_experts: int = 0
    active_experts: int = 0
    d_expert: int = 0
    d_shared: int = 0
    expert_bias: bool = False
    dense_layers: int = 0

    family: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, int | None) and value != field.default:
                # As a Python int: NumPy's would overflow in a large count of FLOPs.
                size = _checks.positive_int(field.name, value)
                object.__setattr__(self, field.name, size)
            elif field.type is bool:
                _checks.flag(field.name, value)
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_kv_heads={self.num_kv_heads} must divide "
                f"num_heads={self.num_heads}, so that the group size is whole."
            )
        for part, whole in [
            ("global_layers", "num_layers"),
            ("dense_layers", "num_layers"),
            ("active_experts", "num_experts"),
        ]:
            if getattr(self, part) > getattr(self, whole):
                raise ValueError(
                    f"{part}={getattr(self, part)} must be at most "
                    f"{whole}={getattr(self, whole)}."
                )
        if self.global_layers + self.uncached_layers > self.num_layers:
            raise ValueError(
                f"global_layers={self.global_layers} and uncached_layers="
                f"{self.uncached_layers} must add up to at most "
                f"num_layers={self.num_layers}."
            )
        if self.uncached_layers == self.num_layers and not self.state + self.conv_state:
            raise ValueError(
                "No layer has a cache or a state. Lower uncached_layers, or give state."
            )
        if self.num_experts and not (self.active_experts and self.d_expert):
            raise ValueError("With num_experts, also give active_experts and d_expert.")
        if not self.kv_latent and (self.q_latent or self.d_rope):
            raise ValueError(
                "q_latent and d_rope belong to latent attention. Give kv_latent too, "
                "or set q_latent=None and d_rope=0."
            )

    def __repr__(self) -> str:
        given = [f for f in fields(self) if getattr(self, f.name) != f.default]
        sizes = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in given)
        return f"Model({sizes})"
