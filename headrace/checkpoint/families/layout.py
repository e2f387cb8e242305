"""Defines `Layout`, which says what a family's checkpoints and adapters call each part of a layer.

A family sets only the names that differ from Llama's. The worker loads its weights by these names,
and the frontend checks LoRA adapters against them.
"""

from msgspec import Struct


class MlpNames(Struct, frozen=True):
    """The names of an MLP's projections."""

    gate: str | None = "gate_proj"
    """This is None if the MLP has no gate, and then the routed experts have none either."""
    up: str = "up_proj"
    """If this equals `gate`, one matrix holds both, with the gate's channels first."""
    down: str = "down_proj"


class Layout(Struct, frozen=True, kw_only=True):
    """The names of a layer's modules, as they follow "model.layers.N." in transformers 5."""

    mixer_norm: str | None = "input_layernorm"
    """This and `mlp_norm` are None if the sublayer does not norm its input."""
    attention: str = "self_attn"
    fused_qkv: str | None = None
    """If this is set, that one matrix holds `q_proj`, `k_proj` and `v_proj`, in this order."""
    fused_by_key_head: bool = False
    """Whether a Gated DeltaNet has `in_proj_qkvz` and `in_proj_ba`, each ordered by key head."""
    mamba: str = "mamba"
    mlp_norm: str | None = "post_attention_layernorm"
    mlp: str = "mlp"
    mlp_names: MlpNames = MlpNames()
    """These apply to the MLP and to the shared expert."""
    router: str = "mlp.gate"
    choice_bias: str = "mlp.gate.e_score_correction_bias"
    experts: str = "mlp.experts"
    shared_expert: str = "mlp.shared_experts"
    """This is the MLP that a sparse layer may have beside its experts."""
    shared_expert_gate: str | None = None
    """If there is such a module, the sigmoid of its output multiplies the shared expert's."""
    transposed_stacks: bool = False
    """Whether experts are stacked as [experts, in_features, out_features], and the gate's channels
    alternate with the up projection's."""
    renames: tuple[tuple[str, str], ...] = ()
    """Each pair has a piece of a stored tensor's name, and what is read in its place."""

    @property
    def expert_names(self) -> MlpNames:
        """The names of a routed expert's projections."""
        return MlpNames() if self.mlp_names.gate else MlpNames(gate=None)

    def renamed(self, name: str) -> str:
        """Returns the name by which the layers know a stored tensor."""
        for stored, known in self.renames:
            name = name.replace(stored, known)
        return name

    def as_stored(self, module: str) -> str:
        """Does the reverse of `renamed`, for a module."""
        name = f"{module}."
        for stored, known in self.renames:
            name = name.replace(known, stored)
        return name.removesuffix(".")
