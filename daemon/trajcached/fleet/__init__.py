"""Sharing through an object store.

Files travel in `packs`: `upload` writes them, and `download` reads them once `inspection` has passed their trees.
Results travel as signed `statements`: `publishing` writes them, `consulting` files them, and the cache pools them.
A daemon without a remote loads neither obstore nor, until asked for its key, cryptography.
"""
