"""Turns existing logs into a recording, in memory that does not grow with their size.

``tables`` and ``rllib_logs`` read rows, ``cells`` makes numbers and times of text, and ``steps``
sorts the rows into episodes and writes them. ``keys`` matches columns with the keys of a Dict.
"""
