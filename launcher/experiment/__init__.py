"""The folders on disk. Files are the truth: clusters share a file system, not a database."""
