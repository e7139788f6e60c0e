"""What a step measured beside its loss, summed over the ranks: the experts' load and the other losses."""

from torch import Tensor

from anygauge.models.language_model import LanguageModel
from anygauge.models.layers.mla import MLAConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.router import Router
from anygauge.models.loss import Loss
from anygauge.models.objective import LossContext
from anygauge.training.diagnostics import TOKEN_LOSSES, LayerNorms, SourceLosses

_OF_ROUTERS = ("balance_loss", "router_z_loss", "seq_aux_loss")
_OF_LAYERS = (*_OF_ROUTERS, "indexer_loss", "mtp_loss", "mtp_tokens")


class StepMetrics:
    """Every rank lays them out alike, whichever layers it holds, so that one reduction serves."""

    def __init__(self, stages: list[LanguageModel], loss: Loss) -> None:
        config, self._objective = stages[0].config, stages[0].objective
        layers = (*config.layers, *config.distinct_predictors)
        routed = [index for index, layer in enumerate(layers) if any(each.config.experts for each in layer)]
        self._rows = {f"{config.names.layers}.{index}": row for row, index in enumerate(routed)}
        self._routers = [each for stage in stages for each in stage.modules() if isinstance(each, Router)]
        routings = [each.routing for each in config.sublayer_configs if isinstance(each, MoEConfig)]
        self._experts = max((each.experts for each in routings), default=0)
        mixers = (each.config for layer in layers for each in layer)
        self._indexers = max(1, sum(isinstance(each, MLAConfig) and each.owns_indexer for each in mixers))
        self._sums = (*_OF_LAYERS, *loss.metrics)
        logged = {
            "balance_loss": self._objective.balance_weight,
            "router_z_loss": self._objective.router_z_weight,
            "seq_aux_loss": self._objective.seq_aux_weight,
            "indexer_loss": self._objective.indexer != "frozen",
            "mtp_loss": self._objective.mtp_weight,
            **dict.fromkeys(loss.metrics, True),
            "expert_load_max": routed,
            "expert_load_min": routed,
        }
        self._names = [name for name, present in logged.items() if present]
        self.sources = SourceLosses()
        self.layers: LayerNorms | None = None  # for the steps that are to measure them

    @property
    def names(self) -> list[str]:
        """Of all that a step returns after its loss and its gradient norm."""
        return [*self._names, *self.sources.names, *(self.layers.names if self.layers else ())]

    def own(self, micro_batches: list[LossContext], like: Tensor) -> Tensor:
        """This rank's terms, in the type of `like`."""
        totals = like.new_zeros(len(self._sums) + len(self._rows) * self._experts if self._names else 0)
        for (quantity, layer), value in (item for each in micro_batches for item in each.measured.items()):
            if quantity == TOKEN_LOSSES:
                continue
            total = self._loads(totals)[self._rows[layer]] if quantity == "load" else totals[self._sums.index(quantity)]
            total.add_(value)
        return totals

    def figures(self, totals: Tensor, tokens: int, denominator: int) -> list[Tensor]:
        """The first of `names`. Losses are means over tokens and layers, and loads are relative to an even one."""
        if not self._names:
            return []
        sums = dict(zip(self._sums, totals[: len(self._sums)], strict=True))
        figures = {name: sums[name] / denominator for name in self._sums[len(_OF_LAYERS) :]}
        figures["indexer_loss"] = sums["indexer_loss"] / (tokens * self._indexers)
        figures["mtp_loss"] = sums["mtp_loss"] / sums["mtp_tokens"].clamp(min=1)
        if self._rows:
            loads = self._loads(totals) / self._loads(totals).mean(1, keepdim=True).clamp(min=1e-9)
            figures |= {name: sums[name] / (tokens * len(self._rows)) for name in _OF_ROUTERS}
            figures |= {"expert_load_max": loads.max(), "expert_load_min": loads.min()}
        return [figures[name] for name in self._names]

    def move_biases(self, totals: Tensor, outcome: Tensor) -> None:
        """Unless the step is skipped."""
        if self._objective.bias_rate:
            rate = outcome.isfinite().all() * self._objective.bias_rate
            for router in self._routers:
                router.move_bias(self._loads(totals)[self._rows[router.layer]], rate)

    def _loads(self, totals: Tensor) -> Tensor:
        return totals[len(self._sums) :].view(len(self._rows), self._experts)
