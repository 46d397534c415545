"""Private: what every runner shares, with no Ray in it.

A call passes through these modules in order:

``intake``    checks and copies the caller's values (with ``values``)
``episodes``  decides whether the call is legal, and turns it into ``records``
``broker``    carries the records between threads; the only owner of locks and waits
``sampler``   feeds them to a policy, and the finished steps to ``batching``
"""
