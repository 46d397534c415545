"""Collects the steps that callers report, for any trainer. It imports neither Ray nor torch.

A call passes through these modules in order. ``docs/architecture.md`` follows one step.

``calls``      checks and copies the caller's values, with ``validation`` and ``layout``
``collector``  takes the lock, and queues whatever must wait for the policy
``lifecycle``  decides whether the call is legal; ``agents`` adds the rules for many agents
``sampler``    runs the policy
``buffer``     stores each step as a row of arrays
``batching``   decides which steps make up the next batch
"""
