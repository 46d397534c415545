"""Runs the same checks under two Ray installs, and compares them. Its interface is the command.

``worker``, ``user_tests`` and ``checks`` run inside each install. The rest never imports Ray.
"""
