"""The one decoder. Activations are [tokens, width] throughout: there is no batch dimension."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from anygauge.job.schema import OF_WHOLE_LAYERS, Recompute
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import CrossEntropyCase, StreamNormCase
from anygauge.kernels.cases.products import ProductCase
from anygauge.kernels.dropout import keyed_dropout
from anygauge.kernels.head_loss import softcapped, with_update
from anygauge.kernels.linear.projection import Rebuild
from anygauge.kernels.rms_norm import stream_norm
from anygauge.models.config import Layer, ModelConfig, NormConfig
from anygauge.models.head import ChunkedHead
from anygauge.models.kv_cache import KVCache, TokenHistory
from anygauge.models.language_model import Feature, LanguageModel
from anygauge.models.layers.context import Context
from anygauge.models.layers.embeddings import EmbeddingTable, HeadTable, PositionTable, TokenTable
from anygauge.models.layers.norms import NoNorm, Norm, RMSNorm, StoredScale, build_norm
from anygauge.models.layers.projection import Projection
from anygauge.models.layers.tiles import in_tiles, is_tiled
from anygauge.models.loss import Head, Readout
from anygauge.models.objective import LossContext, with_loss
from anygauge.models.pack import Pack
from anygauge.models.reward_head import ScoreLayer
from anygauge.parallel import tensor
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.mesh import ALONE, Mesh
from anygauge.parallel.offload import ActivationOffload
from anygauge.parallel.sharding import Sharding


def _stream_norm(parent: str, norm: NormConfig, config: ModelConfig, mesh: Mesh) -> Norm:
    return build_norm(parent, norm, config.hidden, partial_gradient=mesh.layout.sequence)


class DecoderLayer(nn.Module):
    """Each sublayer in turn adds to the residual stream x, as in a pre-norm Transformer (Xiong et al., 2020):

        x = x + dropout(residual_scale * post_norm(sublayer(pre_norm(x))))

    Llama's sublayers are attention and an MLP, with no post-norm and a scale of 1.
    """

    def __init__(self, name: str, layer: Layer, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.name, self.mesh, self.dropout = name, mesh, config.hidden_dropout
        self.pre_norms = nn.ModuleList(
            _stream_norm(name, each.pre_norm, config, mesh) if each.pre_norm else NoNorm() for each in layer
        )
        self.sublayers = nn.ModuleList(each.config.build(name, config, mesh) for each in layer)
        self.post_norms = nn.ModuleList(
            _stream_norm(name, each.post_norm, config, mesh) if each.post_norm else nn.Identity() for each in layer
        )
        self.residual_scales = [each.residual_scale for each in layer]
        self.tiles = [each.config.tiles for each in layer]
        scaled = {str(index): each.stream_scale_name for index, each in enumerate(layer) if each.stream_scale_name}
        self.stream_scales = nn.ModuleDict({index: StoredScale(f"{name}.{own}") for index, own in scaled.items()})

    def forward(self, x: Tensor, context: Context, dtype: torch.dtype, recompute: Recompute, key: str = "") -> Tensor:
        """`context` holds the examples' boundaries and the RoPE tables. `key` seeds this pass's dropout masks."""
        if recompute in OF_WHOLE_LAYERS and torch.is_grad_enabled():
            return checkpoint(self._compute, x, context, dtype, recompute, key, use_reentrant=False)
        return self._compute(x, context, dtype, recompute, key)

    def _compute(self, x: Tensor, context: Context, dtype: torch.dtype, recompute: Recompute, key: str) -> Tensor:
        selective, tiled = recompute == "selective", recompute == "tiled" and is_tiled(len(x), self.mesh.layout)
        # While only the indexers of sparse attention learn, no gradient flows from a sublayer into the stream.
        detached = context.loss_context is not None and context.loss_context.objective.indexer == "warmup"
        output = None  # of the sublayer before. It is added late, so that one kernel can both add and normalise
        steps = zip(self.pre_norms, self.sublayers, self.post_norms, self.residual_scales, strict=True)
        for index, (pre_norm, sublayer, post_norm, residual_scale) in enumerate(steps):
            if isinstance(pre_norm, RMSNorm) and not detached:
                total, normed = stream_norm(x, output, pre_norm.gain, pre_norm.eps, dtype)
                x, source = total, x if output is None else total  # the very tensor that the norm keeps
            else:
                x = x if output is None else x + output
                source = x.detach() if detached else x
                normed = pre_norm(source, dtype)
            del output  # or it would stay in memory through the next sublayer
            # Selective recomputation does not keep the normed input: the backward pass makes it again from `source`.
            rebuild = Rebuild(partial(self._normed, pre_norm, dtype), source) if selective else None
            normed = tensor.enter(normed, self.mesh)  # every tensor-parallel rank gets all the tokens
            if tiled and self.tiles[index]:
                output = in_tiles(partial(sublayer, rebuild=None, context=context), normed)
            else:
                output = sublayer(normed, rebuild, context)
            del normed
            output = post_norm(output, x.dtype) if isinstance(post_norm, Norm) else output
            if residual_scale != 1:
                output = output * residual_scale
            if self.dropout and self.training:
                output = keyed_dropout(output, self.dropout, f"{key} {self.name} {index}")
            if str(index) in self.stream_scales:
                x, output = self.stream_scales[str(index)](x + output), None
        return x if output is None else x + output

    def _normed(self, norm: nn.Module, dtype: torch.dtype, x: Tensor) -> Tensor:
        return tensor.enter(norm(x, dtype), self.mesh)


class MTPLayer(nn.Module):
    """Multi-token prediction: from the states that predict a token, and that token, to those for the next."""

    def __init__(self, name: str, layer: Layer, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, hidden = mesh, config.hidden
        self.token_norm, self.state_norm, self.norm = (
            _stream_norm(name, replace(config.final_norm, name=norm), config, mesh) for norm in config.names.mtp_norms
        )
        outputs: dict[str, tuple[int, ...]] = {config.names.mtp_projection: (hidden,)}
        self.join = Projection(name, 2 * hidden, outputs, False, config.init, mesh, splits_input=True)
        self.block = DecoderLayer(name, layer, config, mesh)

    def forward(
        self, states: Tensor, tokens: Tensor, context: Context, recompute: Recompute, key: str
    ) -> tuple[Tensor, Tensor]:
        """Before its last norm, and after it."""
        both = tensor.enter(torch.cat((self.token_norm(tokens), self.state_norm(states, tokens.dtype)), 1), self.mesh)
        x = self.join(both.narrow(1, *self.mesh.tensor.part(both.shape[1])))
        x = self.block(x, context, x.dtype, recompute, key)
        return x, self.norm(x)


class Decoder(LanguageModel):
    supports = frozenset(get_args(Feature))

    def __init__(self, config: ModelConfig, mesh: Mesh = ALONE, layers: range | None = None) -> None:
        super().__init__(config, mesh, layers or range(config.depth))
        names, table = config.names, (config.vocabulary, config.hidden, config.init, mesh)
        held = [config.layers[i] for i in self.layers] + list(config.predictors if self.is_last else ())
        rotaries = dict.fromkeys(sublayer.config.rotary for layer in held for sublayer in layer)
        self.frequencies = {rotary: rotary.frequencies() for rotary in rotaries if rotary}
        last_embeds = config.tied or bool(config.predictors)
        if self.is_first or (self.is_last and last_embeds):
            self.embedding = EmbeddingTable(names.embedding, *table, last_embeds and len(self.layers) < config.depth)
        if self.is_first and config.learned_positions and config.max_positions:
            self.positions = PositionTable(names.positions, config.max_positions, config.hidden, config.init, mesh)
        self.layer_inputs = config.layer_inputs.build(config, mesh) if config.layer_inputs else None
        self.may_drop_out = config.drops_out
        self.blocks = nn.ModuleList(
            DecoderLayer(f"{names.layers}.{i}", config.layers[i], config, mesh) for i in self.layers
        )
        predictors = enumerate(config.distinct_predictors if self.is_last else (), config.depth)
        self.predictors = nn.ModuleList(MTPLayer(f"{names.layers}.{i}", each, config, mesh) for i, each in predictors)
        if self.is_last:
            self.norm = _stream_norm("", config.final_norm, config, mesh)
        if self.is_last and config.is_reward_model:
            self.score = ScoreLayer(config, mesh)
        elif self.is_last and not config.tied:
            self.untied_head = HeadTable(names.head, *table, False)

    @property
    def units(self) -> Sequence[nn.Module]:
        return [*self.blocks, *self.predictors]

    @property
    def head(self) -> TokenTable:
        return self.embedding if self.config.tied else self.untied_head

    def allocate(self, device: torch.device, dtype: torch.dtype, sharding: Sharding | None = None) -> None:
        super().allocate(device, dtype, sharding)
        self.frequencies = {rotary: each.to(device) for rotary, each in self.frequencies.items()}

    def forward(self, x: Tensor, pack: Pack, readout: Readout, loss_context: LossContext | None = None) -> Tensor:
        x = self.hidden_states(x, pack.position_ids, pack, loss_context)
        if not self.is_last:  # the schedule runs a backward pass even through a first stage in which nothing trains
            return x.requires_grad_() if torch.is_grad_enabled() and not x.requires_grad else x
        normed = self.norm(x, self.dtype)
        x = x if self.config.predicts_from_stream else normed
        loss = readout(self._head(normed, pack), pack, loss_context)
        if loss_context is None or not self.predictors:
            return loss
        return self._with_predictions(loss, x, pack, loss_context)

    def _with_predictions(self, loss: Tensor, x: Tensor, pack: Pack, loss_context: LossContext) -> Tensor:
        """A layer that runs several times has the mean of its own losses and figures."""
        rounds = len(self.config.predictors) // len(self.predictors)
        factor = loss_context.factor * loss_context.objective.mtp_weight / len(self.config.predictors)
        for depth, predictor in enumerate([*self.predictors] * rounds):
            pack = pack.whole.ahead().share(self.mesh).to(self.device)
            own = LossContext(loss_context.objective, loss_context.factor, loss_context.per_token / rounds)
            context, key = self._context(pack.position_ids, pack, own), self._next_dropout_key()
            stream, normed = predictor(
                x, self._dropped(self._token_embeddings(pack.tokens, context), key), context, self.recompute, key
            )
            x = stream if self.config.predicts_from_stream else normed
            for place, value in own.measured.items():
                loss_context.record(*place, loss_context.measured.get(place, 0) + value / rounds)
            loss = with_loss(loss, further := self._head(normed, pack).cross_entropy(factor), factor)
            loss_context.record("mtp_loss", str(depth), further / self.mesh.tensor.size)
            loss_context.record(
                "mtp_tokens", str(depth), torch.full_like(further, len(pack.targets) / self.mesh.tensor.size)
            )
        return loss

    def next_logits(self, new: Sequence[Sequence[int]], cache: KVCache) -> Tensor:
        for limit in {rotary.switches_at for rotary in self.frequencies if rotary.switches_at}:
            new = cache.of("tokens", TokenHistory).replayed_across(limit, new, cache)
        cache.advance(new, self.device)
        return self.logits(self.hidden_states(cache.tokens, cache.positions, cache)[cache.last_rows])

    def logits(self, hidden_states: Tensor) -> Tensor:
        head, normed = self.head, self.norm(hidden_states, self.dtype)
        own = with_update(normed @ head.weight.to(self.dtype).T, head.head_update(normed)).float()
        own = softcapped(own * self.config.logit_scale, self.config.logit_softcap)
        # Each tensor-parallel rank has scored its own part of the vocabulary.
        return all_reduce(pad(own, (head.first, self.config.vocabulary - head.first - head.rows)), self.mesh.tensor)

    def hidden_states(
        self, x: Tensor, positions: Tensor, sequence: Pack | KVCache, loss_context: LossContext | None = None
    ) -> Tensor:
        context, key = self._context(positions, sequence, loss_context), self._next_dropout_key()
        if self.is_first:
            tokens, x = x, self._embedded(x, context, key)
            if self.layer_inputs is not None:
                self.layer_inputs(tokens, x.to(self.dtype), context)
        offload = ActivationOffload()
        for block in self.blocks:
            with offload.layer() if self.offloads_activations else nullcontext():
                x = block(x, context, self.dtype, self.recompute, key)
        return x

    def cases(self) -> list[Case]:
        norms = [norm for block in self.modules() if isinstance(block, DecoderLayer) for norm in block.pre_norms]
        streams = self.config.fp32_stream, self.config.outgrows_fp16
        cases: list[Case] = [
            StreamNormCase(self.config.hidden, norm.eps, norm.weight.requires_grad, *streams, offset=norm.offset)
            for norm in (*norms, *([self.norm] if self.is_last else []))
            if isinstance(norm, RMSNorm)
        ]
        if self.is_last and not self.config.is_reward_model:
            cases.append(CrossEntropyCase(self.head.rows, self.config.logit_softcap))
            cases.append(ProductCase(self.head.rows, self.config.hidden, self.head.weight.requires_grad))
        return cases

    def _token_embeddings(self, tokens: Tensor, context: Context) -> Tensor:
        x, scale = self.embedding(tokens, context, self.config.pad_id, self.dtype), self.config.embedding_scale
        return x if scale == 1 else x * scale

    def _embedded(self, tokens: Tensor, context: Context, key: str) -> Tensor:
        x = self._token_embeddings(tokens, context).to(self.stream_dtype)
        if self.config.learned_positions:
            x = x + self.positions(context.positions, x.dtype)
        return self._dropped(x, key)

    def _dropped(self, x: Tensor, key: str) -> Tensor:
        rate = self.config.embedding_dropout
        return keyed_dropout(x, rate, key) if rate and self.training else x

    def _context(self, positions: Tensor, sequence: Pack | KVCache, loss_context: LossContext | None) -> Context:
        return Context(sequence, positions, self.frequencies, self.mesh, loss_context)

    def _head(self, normed: Tensor, pack: Pack) -> Head:
        if self.config.is_reward_model:
            return self.score(normed, pack)
        return ChunkedHead(normed, self.head, self.config, pack)
