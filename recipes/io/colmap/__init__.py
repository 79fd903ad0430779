"""COLMAP, in a process of its own: its models' files, and the jobs that it is given."""
