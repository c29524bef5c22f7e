"""The launchers of a job: what they tell each other, and how they agree on its hosts."""
