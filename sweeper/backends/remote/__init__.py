"""Holds what back ends share whose machines have disks of their own: the upload, the mirror and the release."""
