"""How many builds an engine takes, and what each is sent: one, or for INT8 up to two."""

from orchestrator.options import Options
from orchestrator.strategies.base import Strategy
from orchestrator.strategies.int8 import Int8Strategy


def strategy_for(options: Options) -> Strategy:
    return Int8Strategy(options) if options.precision == "int8" else Strategy(options)
