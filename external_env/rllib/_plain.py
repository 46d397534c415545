"""Tells whether a runner's connectors are only those that RLlib adds by itself."""

from typing import Any

_DEFAULT_CONNECTORS = {
    *("AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad"),
    *("AddStatesFromEpisodesToBatch", "BatchIndividualItems", "NumpyToTensor"),
    *("GetActions", "TensorToNumpy", "UnBatchToIndividualItems", "RemoveSingleTsTimeRankFromBatch"),
    *("NormalizeAndClipActions", "ListifyDataForVectorEnv"),
}


def stock_name(thing: object) -> str | None:
    """The name of its class, if that is RLlib's own."""
    kind = type(thing)
    return kind.__name__ if kind.__module__.startswith("ray.rllib.") else None


def added_connectors(pipeline: Any) -> list[Any]:
    return [each for each in pipeline.connectors if stock_name(each) not in _DEFAULT_CONNECTORS]
