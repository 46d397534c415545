"""The policy server and its clients. Neither Ray nor torch is imported here, and never pickle.

``protocol`` and ``codec`` are pure, and both ends share them. ``docs/protocol.md`` describes it.
"""
