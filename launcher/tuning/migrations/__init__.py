"""The steps from each format version of the database to the next."""
