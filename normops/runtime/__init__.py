"""What serves every family alike. Nothing here knows a norm.

route.py chooses a call's route, ops.py registers the ops, autograd.py differentiates them, plans.py keeps their plans,
and replay.py teaches a call to the fast path. recomputing.py, saved.py and copy_on_write.py are `recompute`.
"""
