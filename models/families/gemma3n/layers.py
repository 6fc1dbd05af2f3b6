"""Gemma 3n's decoder layer. Its state is several streams, as [tokens, streams, width], of which it computes on one."""

from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.blocks.decoder import heads_of
from shardline.models.blocks.mlp import GatedMLP
from shardline.models.kernels.layout import Paging, Rotation
from shardline.models.kernels.plain.elementwise import ACTIVATIONS
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import Cut, Linear, PackedLinear, QKVLinear, RowLinear, Sharded
from shardline.models.parallel.split import Share, split_width


def kv_owners(text: Any) -> list[int]:
    """For each layer, the layer whose keys and values it reads: itself, or the last of its type that has any."""
    owning = text.num_hidden_layers - text.num_kv_shared_layers
    last = {kind: index for index, kind in enumerate(text.layer_types[:owning])}
    return [index if index < owning else last[kind] for index, kind in enumerate(text.layer_types)]


class Attention(nn.Module):
    def __init__(self, group: Group, text: Any, index: int) -> None:
        super().__init__()
        width, eps, bias, heads = text.hidden_size, text.rms_norm_eps, text.attention_bias, heads_of(group, text)
        self.heads = heads
        self.window = text.sliding_window if text.layer_types[index] == "sliding_attention" else None
        self.stores = kv_owners(text)[index] == index
        self.q_norm = nn.RMSNorm(heads.dim, eps)
        if self.stores:
            self.qkv_proj = QKVLinear(width, heads, bias)
            self.k_norm = nn.RMSNorm(heads.dim, eps)
            self.v_norm = nn.RMSNorm(heads.dim, eps, elementwise_affine=False)
        else:
            self.q_proj = PackedLinear(width, [("q_proj", heads.query.times(heads.dim))], bias)
        self.o_proj = RowLinear(group, heads.query.times(heads.dim), width, bias)

    def forward(self, x: Tensor, rotation: Rotation, cache: Tensor, paging: Paging) -> Tensor:
        if self.stores:
            queries, keys, values = self.qkv_proj(x).split([len(self.heads.query), *[len(self.heads.kv)] * 2], 1)
            qkv = torch.cat([self.q_norm(queries), self.k_norm(keys), self.v_norm(values)], 1)
            queries = kernels.rotate_and_store(qkv, rotation, cache, paging.slots)
        else:
            queries = self.q_norm(self.q_proj(x).unflatten(1, (-1, self.heads.dim)))
            kernels.rotate(queries, rotation)
        return self.o_proj(kernels.paged_attention(queries, cache, paging, 1.0, self.window))


class SparseMLP(GatedMLP):
    """Keeps what stands above the `sparsity` quantile of each token's gates, taking them to be normally distributed."""

    def __init__(self, group: Group, width: int, inner: int, activation: str, sparsity: float) -> None:
        super().__init__(group, width, inner, activation)
        self.group, self.inner = group, inner
        self.deviations = NormalDist().inv_cdf(sparsity)

    def forward(self, x: Tensor) -> Tensor:
        both = self.gate_up_proj(x)
        gates = both.chunk(2, -1)[0]
        exact = gates.float()
        # The statistics are of all the ranks' gates. Those of one slice would make answers depend on the split.
        sums = self.group.all_reduce(torch.stack([exact.sum(-1), exact.square().sum(-1)], -1))
        mean, mean_square = (sums / self.inner).chunk(2, -1)
        deviation = mean_square.addcmul(mean, mean, value=-1).relu_().sqrt_()
        gates.sub_(mean.add(deviation, alpha=self.deviations)).relu_()
        return self.down_proj(kernels.gated(both, self.activation))


class AltUp(nn.Module):
    """Predicts every stream from all of them, then corrects each by how wrong the computed stream's prediction was."""

    def __init__(self, text: Any) -> None:
        super().__init__()
        width, streams = text.hidden_size, text.altup_num_inputs
        self.router_norm = nn.RMSNorm(width, text.rms_norm_eps)
        self.modality_router = nn.Linear(width, streams, bias=False)
        self.prediction_coefs = nn.Linear(streams, streams * streams, bias=False)
        self.correction_coefs = nn.Linear(streams, streams, bias=False)
        self.correct_output_scale = nn.Parameter(torch.empty(width))
        self.active = text.altup_active_idx

    def predict(self, streams: Tensor) -> Tensor:
        mixture = self.prediction_coefs(self._route(streams[:, self.active]))
        return streams.baddbmm(mixture.unflatten(1, (streams.shape[1], -1)), streams)

    def correct(self, predicted: Tensor, computed: Tensor) -> Tensor:
        gains = self.correction_coefs(self._route(computed)).add_(1)
        return predicted.addcmul(gains[:, :, None], (computed - predicted[:, self.active])[:, None])

    def _route(self, x: Tensor) -> Tensor:
        return self.modality_router(self.router_norm(x).div_(x.shape[-1])).tanh_()


class Laurel(nn.Module):
    """A low-rank path beside the attention. Every rank holds it whole, which costs less than a collective would."""

    def __init__(self, text: Any) -> None:
        super().__init__()
        self.linear_left = Linear(text.hidden_size, text.laurel_rank)
        self.linear_right = Linear(text.laurel_rank, text.hidden_size)
        self.post_laurel_norm = nn.RMSNorm(text.hidden_size, text.rms_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.post_laurel_norm(self.linear_right(self.linear_left(x))).add_(x)


class Layer(nn.Module):
    def __init__(self, group: Group, text: Any, index: int) -> None:
        super().__init__()
        width, eps, activation = text.hidden_size, text.rms_norm_eps, text.hidden_activation
        sizes, sparsity = (width, text.intermediate_size[index]), text.activation_sparsity_pattern[index]
        self.altup = AltUp(text)
        self.laurel = Laurel(text)
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(group, text, index)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(width, eps)
        self.mlp = SparseMLP(group, *sizes, activation, sparsity) if sparsity else GatedMLP(group, *sizes, activation)
        self.post_feedforward_layernorm = nn.RMSNorm(width, eps)
        self.per_layer_input_gate = Linear(width, text.hidden_size_per_layer_input)
        self.per_layer_projection = Linear(text.hidden_size_per_layer_input, width)
        self.post_per_layer_input_norm = nn.RMSNorm(width, eps)
        self.activate = ACTIVATIONS[activation]
        self.scales_output = text.altup_correct_scale

    def forward(self, streams: Tensor, own_input: Tensor, rotation: Rotation, cache: Tensor, paging: Paging) -> Tensor:
        predicted = self.altup.predict(streams)
        x = predicted[:, self.altup.active]
        normed = self.input_layernorm(x)
        attended = self.post_attention_layernorm(self.self_attn(normed, rotation, cache, paging))
        x = attended.add_(x).add_(self.laurel(normed)).mul_(0.5**0.5)
        x = self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))).add_(x)
        streams = self.altup.correct(predicted, x)

        x = streams[:, self.altup.active]
        gate = self.per_layer_input_gate(x * self.altup.correct_output_scale if self.scales_output else x.contiguous())
        update = self.post_per_layer_input_norm(self.per_layer_projection(self.activate(gate).mul_(own_input)))
        streams[:, 1:].add_(update[:, None])
        return streams


class EmbeddingColumns(Sharded):
    """Holds some of the columns of every row of the vocabulary."""

    def __init__(self, vocabulary: int, share: Share) -> None:
        super().__init__()
        self.share = share
        self.weight = nn.Parameter(torch.empty(vocabulary, len(share)))

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        return [Cut(f"{path}.weight", (len(self.weight), self.share.total), self.share.held, dim=1)]

    def forward(self, token_ids: Tensor) -> Tensor:
        """An id past the vocabulary, as media's are, gives the first row."""
        return F.embedding(token_ids * (token_ids < len(self.weight)), self.weight)


class LayerInputs(nn.Module):
    """Each layer's own small embedding of a token. The table is a third of the model, so it is split by columns: a
    stage has those of its layers, and deals them to its ranks."""

    def __init__(self, group: Group, text: Any, layers: range) -> None:
        super().__init__()
        self.group, self.width = group, text.hidden_size_per_layer_input
        shares = split_width(len(layers) * self.width, group.size)
        self.sizes = [len(share) for share in shares]
        start = layers.start * self.width + shares[group.rank].held.start
        share = Share(text.num_hidden_layers * self.width, range(start, start + self.sizes[group.rank]))
        self.embed_tokens_per_layer = EmbeddingColumns(text.vocab_size_per_layer_input, share)
        self.projection = PackedLinear(text.hidden_size, [("per_layer_model_projection", share)])
        self.per_layer_projection_norm = nn.RMSNorm(self.width, text.rms_norm_eps)

    def forward(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """[tokens, layers, width]"""
        own = torch.stack([self.embed_tokens_per_layer(token_ids), self.projection(embedded)])
        looked_up, projected = self.group.all_gather(own, self.sizes).unflatten(-1, (-1, self.width))
        normed = self.per_layer_projection_norm(projected * embedded.shape[-1] ** -0.5)
        return normed.add_(looked_up, alpha=self.width**0.5).mul_(0.5**0.5)
