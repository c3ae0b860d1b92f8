"""flowsim's transformer in plain PyTorch: the benchmark's baseline and the tests' reference."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim.grokking import GrokRun, tasks
from flowsim.grokking.training import BETAS


class PlainTransformer(nn.Module):
    """The reference model: every position goes through causal attention, the MLP and the output."""

    def __init__(self, weights: Mapping[str, np.ndarray], heads: int, layer_norm: bool) -> None:
        super().__init__()
        names = [name for name in weights if name.startswith(("w_", "b_"))]
        self.weights = nn.ParameterDict({name: torch.tensor(weights[name]) for name in names})
        self.heads = heads
        embedding_size = weights["w_embed"].shape[1]
        self.norm = (
            nn.LayerNorm(embedding_size, elementwise_affine=False) if layer_norm else nn.Identity()
        )

    def forward(self, pairs: Tensor) -> Tensor:
        """Return the logits (batch, n) at the last position, for the operand `pairs` (batch, 2)."""
        w = self.weights
        a, b = pairs.T
        equals = torch.full_like(a, len(w["w_unembed"]))
        tokens = [a, b, equals] if len(w["w_position"]) == 3 else [a, equals + 1, b, equals]
        x = functional.embedding(torch.stack(tokens, 1), w["w_embed"]) + w["w_position"]
        normed = self.norm(x)
        q, k, v = (
            functional.linear(normed, w[name]).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for name in ("w_query", "w_key", "w_value")
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + functional.linear(attended.transpose(1, 2).flatten(2), w["w_output"])
        hidden = functional.linear(self.norm(x), w["w_in"], w.get("b_in")).relu()
        x = x + functional.linear(hidden, w["w_out"], w.get("b_out"))
        return functional.linear(self.norm(x), w["w_unembed"])[:, -1]


class PlainTrainer:
    """The reference loop with torch's AdamW, from a run's initial weights and on its batches."""

    def __init__(self, run: GrokRun) -> None:
        settings = run.settings
        self.settings = settings
        self.model = PlainTransformer(run.arrays, settings.heads, settings.architecture != "nanda")
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=BETAS, weight_decay=settings.weight_decay
        )
        self.pairs = torch.tensor(np.argwhere(run.arrays["train_pairs"]))
        self.answers = torch.tensor(run.arrays["answers"][run.arrays["train_pairs"]])
        self.step = 0

    def train(self) -> None:
        """Take one optimizer step."""
        self.step += 1
        rate = self.settings.learning_rate * min(1, self.step / self.settings.warmup)
        self.optimizer.param_groups[0]["lr"] = rate
        batch = torch.tensor(tasks.select_batch_indices(self.settings, self.step))
        self.optimizer.zero_grad()
        functional.cross_entropy(self.model(self.pairs[batch]), self.answers[batch]).backward()
        self.optimizer.step()
