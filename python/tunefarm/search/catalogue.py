"""Strategies by name."""

from tunefarm.search.rivals import metaschedule_search, model_search
from tunefarm.search.strategies import StrategyFactory, grid_search, random_search
from tunefarm.support.errors import unknown_name

STRATEGIES: dict[str, StrategyFactory] = {
    "grid": grid_search,
    "random": random_search,
    "model": model_search,
    "metaschedule": metaschedule_search,
}


def strategy_factory(strategy: str | StrategyFactory) -> StrategyFactory:
    if callable(strategy):
        return strategy
    if strategy not in STRATEGIES:
        raise unknown_name("strategy", strategy, STRATEGIES)
    return STRATEGIES[strategy]
