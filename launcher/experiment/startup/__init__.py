"""This folder is put on a local sweep's PYTHONPATH, so it holds nothing but `sitecustomize`."""
