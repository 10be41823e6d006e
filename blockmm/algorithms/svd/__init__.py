"""Finds the leading singular values and vectors of a matrix that need not fit in memory.

The eigenvectors of Aᴴ A come either from block Lanczos (`lanczos.py`), with one pass over A for each block,
or from one Gram product and LAPACK (`gram.py`), whichever is predicted to be quicker. A last pass turns them
into the factors (`factors.py`). Start with `driver.py`.
"""
