"""A dataset on disk, and the ways to record, compare and write one."""
