"""`distribute(loader)`: the plain loader's batches, of which each replica loads only its rows.

Every replica draws the same indices (`loader.py`), loads its share of them (`reader.py`), and gets
from the others what it needs to make the whole batch (`batches.py`).
"""
