"""The disk cache keeps what start-up computed, so that the next start can skip that work.

An entry's name is a hash of everything that its content depends on, so a stale entry is never
found. Its content has checksums, so a damaged one is never used. Any failure only costs time.
"""
