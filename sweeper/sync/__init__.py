"""Copying a sweep folder: one ordering rule, with adapters for SSH, buckets and W&B artifacts."""
