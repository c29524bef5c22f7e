"""Where files lie: on a disk or in an object store, in a folder that one job holds at a time."""
