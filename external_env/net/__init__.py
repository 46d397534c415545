"""The policy server and its clients. Neither Ray nor torch is imported here, and never pickle.

Both ends share ``_wire``, which ``docs/protocol.md`` describes.
"""
