"""Saves and restores a rank's torch objects, for ``save_state()`` and ``load_state()``. Its modules import torch.

Each name in a state is an *entry*. An entry is split into *items*, which are restored independently of each other: a
module's keys, or an optimizer's state for one parameter. An item is a tree of dicts and lists, whose *leaves* are the
tensors and values that torch.distributed.checkpoint stores. The trees without their leaves are the entry's *layout*.
"""
