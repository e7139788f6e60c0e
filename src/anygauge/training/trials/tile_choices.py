"""The tiles that a trial times against each other. Each costs the first run a compilation, so there are few."""

from collections.abc import Callable

from anygauge.devices.device import Compute
from anygauge.kernels.dispatch import Tiles
from anygauge.training.trials import conditions

_SQUARE = Tiles(128, 128, 64, 3)  # every card has room for it
_LOW = Tiles(64, 128, 64, 4)  # less of it is empty where the rows are few
_WIDE = Tiles(128, 256, 64, 3)  # it loads the least for each product, but only data-centre cards have room for it
_SMALL = Tiles(64, 64, 128, 3)  # it gives every multiprocessor work when one example is all there is

FOR_LONG_STEPS, FOR_SHORT_STEPS, FOR_EXPERTS = (_SQUARE, _WIDE), (_SMALL, _LOW), (_SQUARE, _LOW, _WIDE)


def with_tensor_cores(choices: tuple[Tiles, ...]) -> Callable[[Compute], tuple[Tiles, ...]]:
    """Without them, a kernel has one small size."""
    return lambda compute: () if conditions.triton_tensor_cores(compute) else choices
