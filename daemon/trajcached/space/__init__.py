"""Disk space and the soundness of the store.

A collection ends old branches (`retention`), finds what is protected (`survey`), chooses what else to keep (`plan`),
deletes rows (`pruning`), and then deletes the objects that no row needs (`sweep`). `collector` takes these steps in
order, and `budget` decides when. `holders` and `removal` deal with single targets.
`fsck` checks and repairs. `maintenance` is what callers ask for.
"""
