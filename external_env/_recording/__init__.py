"""Recordings: a folder of Parquet files with a row for each step, as ``docs/offline.md`` says.

It lies below ``env``, which writes them; ``offline`` is what users read them with.
"""
