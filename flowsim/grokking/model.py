"""A one-layer transformer that computes only what its last position needs.

The last token is always "=", so there is one query. A key or a value depends only on a token and
its position, so there are about 2n of them however large the batch is. The MLP and the unembedding
see one position. Nothing is approximated.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Transformer:
    """Reads `a / b =`, or `a b =` if there are three positions. `weights.py` gives the shapes."""

    weights: Mapping[str, Tensor]
    heads: int
    layer_norm: bool

    def __call__(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (batch, n) and activations (batch, neurons) for `pairs` (batch, 2)."""
        w = self.weights
        stream = self._attend(pairs)
        preactivations = functional.linear(self._normalise_stream(stream), w["w_in"], w.get("b_in"))
        # ReLU as a product, because on a CPU the backward pass of torch's ReLU branches and is
        # slow.
        activations = preactivations.mul_(preactivations.detach().sign().relu_())
        stream = stream + functional.linear(activations, w["w_out"], w.get("b_out"))
        return functional.linear(self._normalise_stream(stream), w["w_unembed"]), activations

    def _attend(self, pairs: Tensor) -> Tensor:
        """Return the residual stream (batch, embedding) at "=" after attention."""
        w = self.weights
        n, embedding = w["w_unembed"].shape
        elements = w["w_embed"][:n]
        symbols = w["w_embed"][n:]
        positions = w["w_position"]
        # Rows: each element as a, each element as b, "=", and the operator if there is one.
        symbols = symbols + positions[[-1, 1][: len(symbols)]]
        rows = self._normalise_stream(
            torch.cat([elements + positions[0], elements + positions[-2], symbols])
        )
        query = (w["w_query"] @ rows[2 * n]).view(self.heads, -1, 1)
        key_queries = (w["w_key"].view(self.heads, -1, embedding) * query).sum(1)
        scores = key_queries @ rows.T / (embedding // self.heads) ** 0.5  # (heads, rows)
        values = functional.linear(rows, w["w_value"]).view(len(rows), self.heads, -1)

        a = pairs[:, 0]
        b = pairs[:, 1] + n
        symbol_rows = torch.arange(2 * n, len(rows), device=pairs.device)
        attended_rows = torch.cat([a[None], b[None], symbol_rows[:, None].expand(-1, len(pairs))])
        attention = (
            _select(scores, 1, attended_rows.flatten())
            .view(self.heads, *attended_rows.shape)
            .softmax(1)
        )
        a_attention = attention[:, 0]
        b_attention = attention[:, 1]
        symbol_attention = attention[:, 2:]
        mixed = torch.einsum("hsb,shv->bhv", symbol_attention, values[2 * n :])
        mixed = (a_attention.T[..., None] * _select(values, 0, a)).add_(mixed)
        mixed = mixed.addcmul(b_attention.T[..., None], _select(values, 0, b))
        return symbols[0] + functional.linear(mixed.flatten(1), w["w_output"])

    def _normalise_stream(self, stream: Tensor) -> Tensor:
        return functional.layer_norm(stream, stream.shape[-1:]) if self.layer_norm else stream


def _select(values: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gather `index` along `axis`, in the form whose backward pass is deterministic there."""
    if values.is_cpu:
        return values.index_select(axis, index)
    return values[(slice(None),) * axis + (index,)]
