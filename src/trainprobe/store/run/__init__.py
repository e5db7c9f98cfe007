"""A run's folders, and the files of each rank."""
