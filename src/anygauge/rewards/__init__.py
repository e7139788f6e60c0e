"""What scores GRPO's answers. A new kind is a function that makes a `Reward`, and a line in the table."""

from collections.abc import Callable, Sequence

from anygauge.data.datasets.prompts import Prompts
from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.method_keys import GrpoSection
from anygauge.job.user_code import UserCode
from anygauge.metrics import METRICS
from anygauge.rewards.answers import Reward
from anygauge.rewards.built_in import by_length, by_metric, by_pattern
from anygauge.rewards.own import OwnReward

MODEL = "model"
REWARDS: dict[str, Callable[[GrpoSection], Reward]] = {"pattern": by_pattern, "length": by_length}
_KEYS_NEEDED = {"pattern": "pattern", MODEL: "reward_model"}
_NEED_NO_ANSWER = ("valid_json",)


def check_names(settings: GrpoSection, code: UserCode) -> None:
    """The user's own function wins, so that a name that we add later changes no job."""
    own, ours = code.functions(), [*METRICS, *REWARDS, MODEL]
    for name in [each for each in settings.rewards if each not in own]:
        if name not in ours:
            raise InputError(
                f"grpo.rewards: there is no reward {name!r}.{did_you_mean(name, [*ours, *own])} "
                f"Ours are {', '.join(ours)}. For a function of your own, name its file with --code."
            )
        if name in _KEYS_NEEDED and not getattr(settings, _KEYS_NEEDED[name]):
            raise InputError(f"The reward `{name}` needs grpo.{_KEYS_NEEDED[name]}. Set it.")


def find_rewards(settings: GrpoSection, code: UserCode, sets: Sequence[Prompts]) -> dict[str, Reward]:
    """All but the reward model, which needs a device. Refuses a reward that the data can't serve."""
    own, found = code.functions(), dict[str, Reward]()
    for name in settings.rewards:
        if name in own and not (name == MODEL and settings.reward_model):
            found[name] = reward = OwnReward(own[name])
            for each in sets:
                reward.check(name, each.columns)
        elif name in METRICS:
            found[name] = by_metric(METRICS[name])
            for each in () if name in _NEED_NO_ANSWER else sets:
                each.check_answers(f"the reward {name}")
        elif name in REWARDS:
            found[name] = REWARDS[name](settings)
    return found
