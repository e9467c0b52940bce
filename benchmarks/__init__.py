"""This plugin beside a plain task, ``Elastic`` and torchrun. docs/benchmarks.md has the method."""
