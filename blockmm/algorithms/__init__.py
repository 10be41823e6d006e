"""Builds larger operations, such as chains and the SVD, from products and passes.

They ask a runtime for those, and know nothing of lanes or devices.
"""
