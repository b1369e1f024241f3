"""How many builds an engine takes, and what each is sent: one, or for INT8 up to two."""

from orchestrator.formats.base import Model
from orchestrator.options import Options
from orchestrator.strategies.base import Strategy
from orchestrator.strategies.int8 import Int8Strategy
from orchestrator.strategies.prequantised import prequantised_strategy


def strategy_for(options: Options, model: Model | None = None) -> Strategy:
    """`model` may be left out for the key and for reuse, which Q/DQ nodes do not change."""
    if options.precision == "int8":
        return Int8Strategy(options)
    return (model and prequantised_strategy(options, model)) or Strategy(options)
