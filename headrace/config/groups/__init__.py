"""Defines the fields of `ServerConfig`, in one file for each subject.

A msgspec struct can inherit fields from only one base. So each file's class extends the one before
it, in the order in which `--help` lists the flags, and `ServerConfig` extends the last.
"""
