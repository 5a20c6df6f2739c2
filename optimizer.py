"""Gradients -> new weights: clip, then AdamW, at a rate that warms up and then falls (Apriel Voice, 4).

A recipe may hand the matrices of its transformer layers to Muon instead (ours, for models trained from scratch).
"""

import math

import torch
from torch import Tensor

from model import SpeechModel
from parallel import Cluster
from recipe import Recipe
from weights import local

MOMENTUM = 0.95  # Muon's


def schedule(step: int, recipe: Recipe) -> float:
    """The share of the peak learning rate at step 1, 2, ...: a linear warm-up, then half a cosine."""
    warmup = recipe.warmup * recipe.steps
    if step <= warmup:
        return step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (recipe.steps - warmup))) / 2
    return recipe.final_rate + (1 - recipe.final_rate) * cosine


class Muon(torch.optim.Optimizer):
    """Momentum, with each update made nearly orthogonal (Jordan et al., 2024).

    It is torch.optim.Muon with AdamW's scale of update, except that torch's computes in bf16 on every machine.
    """

    def __init__(self, groups: list[dict], dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - MOMENTUM)
                update = orthogonalise(weight.grad.lerp(momentum, MOMENTUM).to(self.dtype))  # Nesterov's
                adamw_scale = 0.2 * math.sqrt(max(weight.shape))  # so that one learning rate serves both
                weight.add_(update, alpha=-group["lr"] * adamw_scale)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which keep the singular vectors and bring every singular value near 1."""
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix  # so that x @ x.T is the smaller square
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    return x.T if tall else x


class Optimizer:
    def __init__(self, model: SpeechModel, recipe: Recipe, dtype: torch.dtype) -> None:
        named = model.state_dict(keep_vars=True)  # whose names stay the same when a layer is wrapped
        self.recipe, self.trained = recipe, {name: p for name, p in named.items() if p.requires_grad}
        matrices = [p for name, p in self.trained.items() if recipe.muon and ".layers." in name and p.ndim == 2]
        projector = [p for name, p in self.trained.items() if name.startswith("projector.")]
        taken = {*matrices, *projector}
        rest = [p for p in self.trained.values() if p not in taken]
        peaks = (rest, recipe.learning_rate), (projector, recipe.projector_learning_rate or recipe.learning_rate)
        groups = [{"params": params, "peak": peak} for params, peak in peaks if params]
        self.parts: list[torch.optim.Optimizer] = []
        if matrices:
            group = {"params": matrices, "peak": recipe.learning_rate}
            self.parts.append(Muon([group], dtype))
        if groups:
            self.parts.append(torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True))

    def clip(self, cluster: Cluster) -> float:
        """Shorten the gradient to `clip_norm` at most, and return the length that it had."""
        slices = [local(parameter.grad) for parameter in self.trained.values() if parameter.grad is not None]
        norm = math.sqrt(cluster.sum(torch.nn.utils.get_total_norm(slices).double() ** 2))
        if norm > self.recipe.clip_norm:
            torch._foreach_mul_(slices, self.recipe.clip_norm / norm)
        return norm

    def update(self, step: int) -> float:
        """Returns the decoder's rate, or else the projector's."""
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = schedule(step, self.recipe) * group["peak"]
            part.step()
            part.zero_grad()
        return self.parts[0].param_groups[0]["lr"]

    def moments(self, step: int) -> dict[str, Tensor]:
        """The running averages, by name, for a checkpoint. If there are none yet, they are zeros as of `step`."""
        names, found = {parameter: name for name, parameter in self.trained.items()}, dict[str, Tensor]()
        for part in self.parts:
            kinds = ["momentum_buffer"] if isinstance(part, Muon) else ["exp_avg", "exp_avg_sq"]
            for parameter in (parameter for group in part.param_groups for parameter in group["params"]):
                if not (state := part.state[parameter]):
                    state |= {kind: torch.zeros_like(parameter) for kind in kinds}
                    state["step"] = torch.tensor(float(step), device=parameter.device)
                found |= {f"{names[parameter]}.{kind}": state[kind] for kind in kinds}
        return found
