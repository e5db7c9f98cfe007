"""Ranges for Ascend's profiler. Nothing reads them here."""


def range_push(message):
    return 0


def range_pop():
    return 0
