"""`owinca train`, and the two training scripts. Nothing imports torch until the flags have been parsed."""

from owinca_train.allocator import keep_freed_memory
from owinca_train.training.flags import parse


def main(model_name: str, args: list[str]) -> None:
    given = parse(model_name, args)
    from owinca_train.training.merge import merge

    plan = merge(model_name, given)
    from owinca_train.training.session import carry_out
    from owinca_train.training.team import disband

    keep_freed_memory()
    carry_out(plan)
    disband()
